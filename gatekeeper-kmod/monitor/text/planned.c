// SPDX-License-Identifier: GPL-2.0
/* Apply the patch plan for vmlinux, whose rows rewriter/layouts/code.py defines. */
#include "kernel/kprobes.h"
#include "layouts.h"
#include "pks/cpu.h"
#include "state/copies.h"
#include "text/patches.h"

union jump_entry {
	BYTES(SIZE__jump_entry);
	MEMBER(jump_entry, code, s32);
};

extern const union jump_entry __start___jump_table[], __stop___jump_table[];
extern const struct kd_planned kd_planned[], kd_planned_end[];
extern const struct kd_excuse kd_excuses[], kd_excuses_end[];
extern const u8 kd_moved[], kd_moved_end[];

/* If every branch to `target` spells a sequence, take the direct one; the scan will list it. */
static bool add(struct kd_patch *patch, u32 field, const void *target)
{
	if (kd_is_probed(patch->site, patch->size))
		return false;
	if (field && !kd_patch_aim(patch, field, target) && KD_PKS &&
	    !kd_patch_veneer(patch, field, target))
		kd_patch_aim(patch, field, target);
	return kd_patch_add(patch);
}

/*
 * kprobes decodes every jump label, and stops the kernel if one is neither a jump nor a nop. So
 * the entry of a label that a patch takes in is pointed at the patch's own jump.
 */
static void move_label(const struct kd_patch *taker)
{
	kd_for_each(entry, __start___jump_table, __stop___jump_table) {
		struct kd_patch patch;
		s32 distance = taker->site - (u8 *)&entry->code;

		if ((u32)(entry->code - distance) >= taker->size)
			continue;
		kd_patch_init(&patch, (u8 *)&entry->code, sizeof(distance), KD_PATCH_DATA);
		memcpy(patch.new, &distance, sizeof(distance));
		kd_patch_add(&patch);
		break;
	}
}

static bool is_as_planned(const struct kd_planned *row, const u8 *code)
{
	for (u32 i = 0; i < row->size; i++)
		if (code[i] != row->old[i] && !(row->loose >> i & 1))
			return false;
	return true;
}

/* Compare each site's bytes, and make its patch pending. False if any is not as it should be. */
bool kd_planned_prepare(const struct kd_sites *sites)
{
	struct kd_patch patch;

	kd_for_each(site, sites->first, sites->end) {
		if (kd_has_copies &&
		    kd_patches_within(site->call, site->call + 1, KD_PATCH_FOR_COPIES, 0))
			continue;
		kd_patch_init(&patch, site->call, BRANCH_SIZE, KD_PATCH_CALL | sites->flags);
		if ((*site->call != OP_CALL && *site->call != OP_JMP) ||
		    kd_past_thunk(site->call + BRANCH_SIZE + *(s32 *)(site->call + 1)) !=
			    site->original ||
		    !add(&patch, 1, site->replacement))
			return false;
	}
	kd_for_each(row, kd_planned, KD_PKS && sites->is_for_pks ? kd_planned_end : kd_planned) {
		if (row->when & KD_WHEN_WITHOUT_PTI && kd_has_pti)
			continue;
		kd_patch_init(&patch, (u8 *)_stext + row->site, row->size, row->when);
		memcpy(patch.new, row->new, row->size);
		if (!is_as_planned(row, patch.old)) {
			if (!(row->when & KD_WHEN_CHOSEN) || kd_is_probed(patch.site, patch.size))
				return false;
		} else if (!kd_patches_within(patch.site, patch.site + patch.size, 0, 0)) {
			if (!add(&patch, row->field, kd_moved + row->stub))
				return false;
			if (row->when & KD_WHEN_WITH_LABEL)
				move_label(&patch);
		}
	}
	return true;
}

/* Any context. */
enum kd_reason kd_planned_excuse(ulong address)
{
	kd_for_each(excuse, kd_excuses, kd_excuses_end)
		if (address == (ulong)_stext + excuse->site)
			return excuse->reason;
	return KD_NO_REASON;
}

/* For an address in a stub, a slot or a copy, the address that it stands in for. Any context. */
ulong kd_origin(ulong address)
{
	ulong origin;

	if (READ_ONCE(kd_has_copies))
		address = kd_copy_origin(address);
	if (!KD_PKS)
		return address;
	/* A veneer in a slot can lead from a stub, and a stub's own jump can be rewritten at run
	 * time. */
	address = kd_slot_origin(address);
	if (!within(address, kd_moved, kd_moved_end))
		return address;
	origin = address;
	kd_for_each(row, kd_planned, kd_planned_end)
		if (row->field && (ulong)kd_moved + row->stub <= address)
			origin = (ulong)_stext + row->site;
	return origin;
}
