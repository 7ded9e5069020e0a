// SPDX-License-Identifier: GPL-2.0
/*
 * Link a copy to its original: add the address of an anchor to each of the copy's fields. See
 * rewriter/layouts/copy.py for the tables.
 */
#include "kernel/kprobes.h"
#include "pks/filter.h"
#include "rewrite/rewrite.h"
#include "copies/copies.h"

/* The low bits of a jump label's key are flags. */
#define KEY_FLAGS 3UL

union jump_entry {
	BYTES(SIZE__jump_entry);
	MEMBER(jump_entry, code, s32);
	MEMBER(jump_entry, key, long);
};

union labelled_module {
	MEMBER(module, jump_entries, const union jump_entry *);
	MEMBER(module, num_jump_entries, u32);
};

/* The most that text_poke() takes at once. Under text_mutex. */
static u8 buffer[PAGE_SIZE];

static ulong key_of_label(const union module *module, ulong site)
{
	const union labelled_module *labels = (const void *)module;

	kd_for_each(entry, labels->jump_entries, labels->jump_entries + labels->num_jump_entries)
		if ((ulong)&entry->code + entry->code == site)
			return ((ulong)&entry->key + entry->key) & ~KEY_FLAGS;
	return 0;
}

/* A call goes straight to its import, unless the monitor has something to do. */
static bool needs_gate(u32 number)
{
	const struct kd_sgt_exit *exit = &kd_sgt.exits[number];

	return exit->is_indirect || exit->way || READ_ONCE(kofferdam_watched[number]);
}

static ulong gate_of(const struct kd_loaded *loaded, u32 exit)
{
	kd_for_each_row(gate, kd_sgt.gates, loaded->form->gates)
		if (gate->kind > KD_GATE_ENTRY && gate->exit == exit)
			return loaded->gates.start + gate->offset;
	return 0;
}

/* 0 for a weak import that nothing exports, or for what only init code that has gone refers to. */
static ulong address_of(const struct kd_loaded *loaded, const struct kd_anchor *anchor)
{
	const char *name = kd_anchor_names(loaded->copy_descriptor) + anchor->name;
	ulong place = kd_address_of(loaded, anchor->place);

	switch (anchor->kind) {
	case KD_ANCHOR_EXIT:
		return needs_gate(anchor->place) ? gate_of(loaded, anchor->place)
						 : kd_find_export(name);
	case KD_ANCHOR_IMPORT:
		return kd_find_export(name);
	case KD_ANCHOR_FILTER:
		return (ulong)kd_filter;
	case KD_ANCHOR_RELATIVE:
		return place ? place + *(const s32 *)place : 0;
	case KD_ANCHOR_SIGNED:
		return place ? *(const s32 *)place : 0;
	case KD_ANCHOR_WORD:
		return place ? *(const ulong *)place : 0;
	case KD_ANCHOR_KEY:
		return key_of_label(loaded->module, place);
	}
	return place;
}

static const struct kd_anchor *anchor_of(const struct kd_loaded *loaded, u32 number)
{
	return kd_anchors(loaded->copy_descriptor) + KD_FORMS * number +
	       (loaded->presence == KD_REWRITTEN);
}

/* Give each field its anchor's wanted address. No CPU may run a field that changes. */
static void write_links(const struct kd_copy_descriptor *copy, bool is_first)
{
	struct kd_anchor_state *states = kd_anchor_states(copy);
	u8 *text = (u8 *)copy->text;
	u32 start = 0, size = 0;

	kd_for_each(link, kd_links(copy), kd_links(copy) + copy->links) {
		const struct kd_anchor_state *state = &states[link->anchor >> KD_LINK_BITS];
		u32 kind = link->anchor % (1 << KD_LINK_BITS);
		u32 end = link->offset + (kind == KD_LINK_WORD ? sizeof(u64) : sizeof(u32));
		ulong change = state->wanted - state->linked;

		if (is_first && kind == KD_LINK_RELATIVE)
			change -= copy->text + link->offset;
		if (!change)
			continue;
		if (size && end - start > sizeof(buffer)) {
			text_poke(text + start, buffer, size);
			size = 0;
		}
		if (!size)
			start = link->offset;
		memcpy(buffer + size, text + start + size, end - start - size);
		size = end - start;
		if (kind == KD_LINK_WORD)
			*(u64 *)(buffer + link->offset - start) += change;
		else
			*(u32 *)(buffer + link->offset - start) += change;
	}
	if (size)
		text_poke(text + start, buffer, size);
	kd_for_each(state, states, states + copy->anchors)
		state->linked = state->wanted;
}

/*
 * Work out the anchors of a module that is not redirected yet, and so has the bytes that the loader
 * left. kd_copy_write_links() must follow.
 */
bool kd_copy_locate(const struct kd_loaded *loaded, char *refusal)
{
	const struct kd_copy_descriptor *copy = loaded->copy_descriptor;

	for (u32 number = 0; number < copy->anchors; number++) {
		const struct kd_anchor *anchor = anchor_of(loaded, number);
		const u8 *field = (u8 *)kd_address_of(loaded, anchor->place);
		bool is_read = anchor->kind >= KD_ANCHOR_RELATIVE && anchor->kind <= KD_ANCHOR_WORD;

		/* An optimised kprobe's jump can lie over the field. */
		if (is_read && field && kd_is_probed(field, sizeof(u32))) {
			snprintf(
				refusal, KD_REFUSAL_SIZE,
				"a kprobe hides the code at %pS, which the monitor must read; remove it",
				field);
			return false;
		}
	}
	for (u32 number = 0; number < copy->anchors; number++) {
		const struct kd_anchor *anchor = anchor_of(loaded, number);

		kd_anchor_states(copy)[number].wanted = address_of(loaded, anchor) + anchor->addend;
	}
	return true;
}

/* No CPU may be running the copy. With keys, the caller must remove sequences from it afterwards.
 */
void kd_copy_write_links(const struct kd_sgt_module *row)
{
	struct kd_copy *copy = kd_copy_of(row);
	u8 *text = (u8 *)copy->descriptor->text;

	/* With keys, a field may have spelled a sensitive sequence, and its instruction moved. */
	kd_patches_undo(text, text + copy->descriptor->text_size);
	write_links(copy->descriptor, !copy->is_linked);
	copy->is_linked = true;
}

/* Does a call go straight to its import that needs its gate, or the other way round? */
static bool is_misrouted(const struct kd_loaded *loaded, u32 number)
{
	const struct kd_anchor *anchor = anchor_of(loaded, number);
	ulong linked = kd_anchor_states(loaded->copy_descriptor)[number].linked;

	return anchor->kind == KD_ANCHOR_EXIT &&
	       needs_gate(anchor->place) != kd_in_span(&loaded->gates, linked);
}

/* Returns whether any call is misrouted. With `reroute`, needs module_mutex. */
static bool find_misrouted(bool reroute)
{
	bool found = false;

	kd_for_each(loaded, kd_all_loaded, kd_all_loaded + KD_MODULES) {
		const struct kd_copy_descriptor *copy = loaded->copy_descriptor;

		for (u32 number = 0; copy && number < copy->anchors; number++) {
			if (!is_misrouted(loaded, number))
				continue;
			found = true;
			if (reroute)
				kd_anchor_states(copy)[number].wanted =
					address_of(loaded, anchor_of(loaded, number));
		}
	}
	return found;
}

static int write_all_links(void *unused __unused)
{
	kd_for_each(row, kd_sgt.modules, kd_sgt.modules_end)
		if (kd_copy_in_use(row))
			kd_copy_write_links(row);
	return 0;
}

/* Send the copies' calls through exactly those gates that kofferdam_watched marks. */
void kd_copies_follow_gates(void)
{
	if (!kd_has_copies || !find_misrouted(false))
		return;
	kd_lock_code();
	find_misrouted(true);
	kd_patch_stopped(write_all_links, NULL);
	kd_unlock_code();
	kd_rewrite_all();
}
