// SPDX-License-Identifier: GPL-2.0
/* Is a module in memory the one that was planned for? fingerprint.py describes its code. */
#include "kernel/kprobes.h"
#include "kernel/modules.h"
#include "text/fingerprint.h"
#include "text/patches.h"

#define NT_GNU_BUILD_ID 3
#define OP_NOP_BYTE 0x90

struct note {
	u32 name_size, size, type;
	char name[4];
	u8 bytes[];
};

static bool holds_note(const union module *module, u32 base, u32 size,
		       const struct kd_build_id *wanted)
{
	struct kd_span span = kd_span_at(module, base, size);

	for (ulong at = 0; at + sizeof(struct note) + wanted->size <= span.size;
	     at += sizeof(u32)) {
		const struct note *note = (void *)span.start + at;

		if (note->type == NT_GNU_BUILD_ID && note->size == wanted->size &&
		    !memcmp(note->name, "GNU", sizeof(note->name)) &&
		    !memcmp(note->bytes, wanted->bytes, wanted->size))
			return true;
	}
	return false;
}

/*
 * The loader keeps no pointer to a module's notes until it has started, so they are searched for.
 * Needs readable code, and the module must stay; module_mutex keeps its init memory.
 */
bool kd_has_build_id(const union module *module, const struct kd_build_id *wanted)
{
	bool found = !wanted->size;

	mutex_lock(&module_mutex);
#define SEARCH(base, size) found = found || holds_note(module, base, size, wanted);
	KD_MODULE_REGIONS(SEARCH)
	mutex_unlock(&module_mutex);
	return found;
}

/* The first function that differs, other than by a kprobe or one of our patches; or NULL. */
static const u8 *compare(const union module *module, bool init, const u8 *steps)
{
	struct kd_span text = init ? kd_init_text_of(module) : kd_text_of(module);
	const u8 *code = (u8 *)text.start, *function = code;
	u32 crc = ~0u, word;

	for (;;) {
		u32 step = *steps >> KD_COUNT_BITS, count = *steps++ % (1 << KD_COUNT_BITS);

		if (step == KD_STEP_CHECK && count)
			return NULL;
		if ((ulong)code + count > text.start + text.size)
			return function;
		if (step == KD_STEP_FIXED) {
			crc = crc32_le(crc, code, count);
		} else if (step == KD_STEP_ANCHORED || step == KD_STEP_CALLED) {
			const u8 *end = code + sizeof(word), *target = end + *(s32 *)code;

			word = kd_past_thunk(target) -
			       (step == KD_STEP_CALLED ? end : (u8 *)_stext + sizeof(word));
			crc = crc32_le(crc, &word, sizeof(word));
		} else if (step == KD_STEP_PADDING) {
			if (memchr_inv(code, OP_NOP_BYTE, count) && kd_past_thunk(code) == code)
				return function;
		} else if (step == KD_STEP_CHECK) {
			if (~crc != *(u32 *)steps && !kd_is_probed(function, code - function) &&
			    !kd_patches_within(function, code, 0, 0))
				return function;
			steps += sizeof(crc);
			function = code;
			crc = ~0u;
		}
		code += count;
	}
}

/*
 * Does a module's code differ from its fingerprint? Pass `with_init` only if the init code has yet
 * to run. Needs readable code, and kprobes locked.
 */
bool kd_code_differs(const union module *module, const struct kd_sgt_form *form, bool with_init,
		     char *refusal)
{
	const u8 *changed = compare(module, false, (u8 *)kd_sgt.pool + form->fingerprint);

	if (!changed && with_init)
		changed = compare(module, true, (u8 *)kd_sgt.pool + form->init_fingerprint);
	if (changed)
		snprintf(refusal, KD_REFUSAL_SIZE, "the code of %ps is not as planned", changed);
	return changed;
}
