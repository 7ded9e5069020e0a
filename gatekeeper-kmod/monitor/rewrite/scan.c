// SPDX-License-Identifier: GPL-2.0
/* Find the sequences that are left without a guard, in all executable memory as it is now. */
#include "pks/pages.h"
#include "state/loaded.h"
#include "rewrite/rewrite.h"

/* Whose code is at this address? If it is a module's, the module must stay loaded. */
enum kd_area kd_area_of(const u8 *code)
{
	ulong address = (ulong)code;
	const struct kd_sgt_module *row;

	if (address < (ulong)_stext)
		return KD_TRAMPOLINE;
	if (!in_module_area(address))
		return KD_KERNEL;
	if (kd_in_monitor(address))
		return KD_MONITOR;
	if ((row = kd_module_at(address)))
		return kd_loaded(row)->presence == KD_ATTACHED ||
				       kd_in_span(&kd_loaded(row)->copy, address)
			       ? KD_IN_ATTACHED
			       : KD_ISOLATED;
	return kd_module_of(address) ? KD_OUTSIDE : KD_GENERATED;
}

#define BEGINS(code, end, bytes) \
	((code) + sizeof(bytes) - 1 <= (end) && !memcmp(code, bytes, sizeof(bytes) - 1))

/*
 * Is the sequence one of ours, as shown by the check that follows it? The verifier has made sure
 * that in an isolated module only guards and gates look like that.
 */
bool kd_is_guarded(const u8 *sequence, u32 size, const u8 *end)
{
	enum kd_area area = kd_area_of(sequence);
	const u8 *next = sequence + size;

	if (area != KD_MONITOR && area != KD_ISOLATED)
		return false;
	/* `cmp $MSR_PKRS, %ecx`; or `lea -MSR_PKRS(%rcx), %rcx` and jecxz */
	if (BEGINS(next, end, "\x81\xf9\xe1\x06\0\0") ||
	    BEGINS(next, end, "\x48\x8d\x89\x1f\xf9\xff\xff\x67\xe3"))
		return true;
	/* The guard reads the register back. A move's ModRM byte is not part of its sequence. */
	next = sequence + 3;
	next += BEGINS(next, end, "\x41");
	return area == KD_MONITOR && next + 2 <= end && next[0] == 0x0f &&
	       next[1] == (sequence[1] & ~2);
}

static const u8 *first_unguarded(ulong start, u32 *size)
{
	for (ulong stop; kd_pages_next_code(&start, &stop); start = stop)
		for (const u8 *code = (u8 *)start;
		     (code = kd_find_sequence(code, (u8 *)stop, size)); code++)
			if (!kd_is_guarded(code, *size, (u8 *)stop))
				return code;
	return NULL;
}

/* The first unguarded sequence from `sequence->address` on. Needs kd_lock. */
bool kd_get_sequence(struct kd_sequence *sequence)
{
	const u8 *code;
	u32 previous, size;

	if (!KD_PKS || !kd_is_armed())
		return false;
	mutex_lock(&module_mutex);
	mutex_lock(&text_mutex);
	kd_pages_lock();
	previous = kofferdam_open_code();
	code = first_unguarded(sequence->address, &size);
	if (code) {
		sequence->address = (ulong)code;
		sequence->area = kd_area_of(code);
		sequence->reason =
			kd_planned_excuse((ulong)code) ?: kd_rewrite_obstacle(code, size);
		snprintf(sequence->place, sizeof(sequence->place), "%pS", code);
	}
	kofferdam_close(previous);
	kd_pages_unlock();
	mutex_unlock(&text_mutex);
	mutex_unlock(&module_mutex);
	return code;
}
