// SPDX-License-Identifier: GPL-2.0
/* The table of every change that the monitor has made to code, or is about to. */
#include "kernel/kprobes.h"
#include "pks/pages.h"
#include "text/patches.h"

#define MARGIN (KD_LONGEST_SEQUENCE - 1)

/* Room for more `ins` instructions than all drivers of a distribution have together. */
#define PORT_INPUTS 512

/* A row is free if it has no site. A patch that is not planned has a slot, or is of an `ins`. */
static struct kd_patch patches[KD_PLANNED_PATCHES + KD_PKS * (KD_SLOTS + PORT_INPUTS)];
static struct kd_patch *patches_end = patches;

#define kd_for_each_patch(patch)                            \
	kd_for_each(patch, patches, READ_ONCE(patches_end)) \
		if (READ_ONCE(patch->site))

void text_poke_sync(void);

/* Start a patch whose new bytes are still the old ones. */
void kd_patch_init(struct kd_patch *patch, u8 *site, u32 size, u32 flags)
{
	*patch = (struct kd_patch){ .site = site, .size = size, .flags = flags };
	memcpy(patch->old, site, size);
	memcpy(patch->new, site, size);
}

/* Aim the displacement at `field` at a target. False if a sequence then overlaps the patch. */
bool kd_patch_aim(struct kd_patch *patch, u32 field, const void *target)
{
	u8 code[MARGIN + KD_PATCH_SIZE + MARGIN], *stop = code + MARGIN + patch->size;
	s32 distance = (const u8 *)target - patch->site - field - sizeof(distance);
	const u8 *found = code;
	u32 size;

	memcpy(patch->new + field, &distance, sizeof(distance));
	memset(code, OP_INT3, sizeof(code));
	copy_from_kernel_nofault(code, patch->site - MARGIN, MARGIN);
	memcpy(code + MARGIN, patch->new, patch->size);
	copy_from_kernel_nofault(stop, patch->site + patch->size, MARGIN);
	for (; (found = kd_find_sequence(found, stop + MARGIN, &size)); found++)
		if (found < stop && found + size > code + MARGIN)
			return false;
	return true;
}

/* Send a branch to its target by way of a slot, so that its displacement changes. */
bool kd_patch_veneer(struct kd_patch *patch, u32 field, const void *target)
{
	struct kd_slot content;

	for (u8 *slot = NULL; (slot = kd_slot_next(slot));)
		if (kd_patch_aim(patch, field, slot) &&
		    kd_recode_jump(&content, (ulong)slot, (ulong)target)) {
			patch->slot = slot;
			kd_slot_take(slot, &content, patch->site, patch->size,
				     patch->new[field - 1] == OP_CALL);
			return true;
		}
	return false;
}

/* Queue a patch. Returns false, and gives up its slot, if the table is full. */
bool kd_patch_add(const struct kd_patch *patch)
{
	struct kd_patch *row = patches;

	while (row->site)
		if (++row == patches + ARRAY_SIZE(patches)) {
			if (KD_PKS && patch->slot)
				kd_slot_retire(patch->slot);
			return false;
		}
	*row = *patch;
	if (row == patches_end)
		store_release(patches_end, row + 1);
	return true;
}

/* The function that a call reaches, if call depth tracking has sent it to a thunk. Reads code. */
const u8 *kd_past_thunk(const u8 *target)
{
#if KD_CALL_THUNK_SIZE
	extern const u8 skl_call_thunk_template[];
	/* The thunk is `sarq $5, %gs:COUNTER`. Its displacement varies, so skip it. */
	const u32 opcode_size = KD_CALL_THUNK_SIZE - sizeof(s32) - 1;
	u8 code[KD_CALL_THUNK_SIZE];

	if (kd_tracks_call_depth() && !copy_from_kernel_nofault(code, target, sizeof(code)) &&
	    !memcmp(code, skl_call_thunk_template, opcode_size))
		return target + KD_CALL_THUNK_SIZE;
#endif
	return target;
}

/* Does the site hold what was written there? */
static bool is_in_place(const struct kd_patch *patch)
{
	u8 code[KD_PATCH_SIZE];

	if (copy_from_kernel_nofault(code, patch->site, patch->size))
		return false;
	return patch->is_trap
		       ? *code == OP_INT3 && !memcmp(code + 1, patch->old + 1, patch->size - 1)
		       : !memcmp(code, patch->new, patch->size);
}

/* Was the rewritten code freed, or patched anew as static calls are? Its slot is then unused. */
static bool is_obsolete(const struct kd_patch *patch)
{
	return patch->flags & KD_PATCH_REWRITE && patch->written && !is_in_place(patch) &&
	       !kd_is_probed(patch->site, patch->size);
}

/*
 * Is a patch with flags `having` and not `lacking` in the range? Needs only readable code; without
 * text_mutex, the answer may be out of date.
 */
bool kd_patches_within(const u8 *start, const u8 *end, u32 having, u32 lacking)
{
	kd_for_each_patch(patch)
		if (patch->site < end && patch->site + patch->size > start &&
		    (patch->flags & (having | lacking)) == having && !is_obsolete(patch))
			return true;
	return false;
}

/* Did a branch between these addresses lead to `target` before it was patched? Any context. */
bool kd_patches_led_to(const u8 *start, const u8 *end, const u8 *target)
{
	kd_for_each_patch(patch)
		if (within((ulong)patch->site, start, end) && patch->size >= BRANCH_SIZE &&
		    kd_past_thunk(patch->site + patch->size +
				  *(s32 *)(patch->old + patch->size - sizeof(s32))) == target)
			return true;
	return false;
}

/* Would code that is stopped at this address go on in the middle of a pending patch? */
bool kd_patches_surround(ulong address)
{
	kd_for_each_patch(patch)
		if (!patch->written && within(address, patch->site + 1, patch->site + patch->size))
			return true;
	return false;
}

bool kd_patches_pending(void)
{
	kd_for_each_patch(patch)
		if (!patch->written)
			return true;
	return false;
}

static void put(const struct kd_patch *patch, const u8 *bytes)
{
	if (patch->flags & KD_PATCH_DATA)
		kd_pages_force(patch->site, bytes, patch->size);
	else
		text_poke(patch->site, bytes, patch->size);
}

/* Write all pending patches. No CPU may be running the code. */
void kd_patches_write(void)
{
	kd_for_each_patch(patch)
		if (!patch->written) {
			put(patch, patch->new);
			patch->written = true;
		}
}

static void forget(struct kd_patch *patch)
{
	if (KD_PKS && patch->slot)
		kd_slot_retire(patch->slot);
	WRITE_ONCE(patch->site, NULL);
}

/* The slot stays as it is, since tasks may be in it. */
static void undo(struct kd_patch *patch)
{
	if (!is_obsolete(patch))
		put(patch, patch->old);
	forget(patch);
}

/* Write the pending patch of a branch that the kernel itself patches, and in the same way. */
void kd_patches_write_branch(const u8 *site)
{
	kd_for_each_patch(patch)
		if (!patch->written && patch->site == site) {
			text_poke_bp(patch->site, patch->new, patch->size, NULL);
			patch->written = true;
		}
}

/*
 * The first half of patching code that may be running: each pending patch, which must be a jump to
 * its slot, gets a trap on its first byte. Returns whether there was any. The caller sends those
 * traps on to the slots, and waits until no task is left between the old instructions.
 */
bool kd_patches_write_traps(void)
{
	const u8 trap = OP_INT3;
	bool found = false;

	kd_for_each_patch(patch)
		if (!patch->written) {
			WRITE_ONCE(patch->is_trap, true);
			text_poke(patch->site, &trap, sizeof(trap));
			found = patch->written = true;
		}
	if (found)
		text_poke_sync();
	return found;
}

/* Turn the traps into the jumps. text_mutex was dropped, so the code may be gone or probed. */
void kd_patches_replace_traps(void)
{
	kd_for_each_patch(patch) {
		bool is_ours = patch->is_trap && is_in_place(patch);
		bool is_probed = patch->is_trap && kd_is_probed(patch->site, patch->size);

		if (!patch->is_trap)
			continue;
		if (is_ours && !is_probed) {
			text_poke(patch->site + 1, patch->new + 1, patch->size - 1);
			text_poke_sync();
		}
		if (is_ours || is_probed) {
			text_poke(patch->site, is_probed ? patch->old : patch->new, 1);
			/* Also waits for each CPU that is handling the trap. */
			text_poke_sync();
		}
		WRITE_ONCE(patch->is_trap, false);
		if (!is_ours || is_probed)
			forget(patch);
	}
}

/* The slot at which a trap at this address is to resume, or NULL. Any context. */
u8 *kd_patches_slot_of_trap(ulong address)
{
	kd_for_each_patch(patch)
		if ((ulong)patch->site == address && READ_ONCE(patch->is_trap))
			return patch->slot;
	return NULL;
}

void kd_patches_drop_pending(void)
{
	kd_for_each_patch(patch)
		if (!patch->written)
			forget(patch);
}

/* Free the slots of obsolete patches. Sleeps until no task is left in one. */
void kd_patches_collect(void)
{
	kd_for_each_patch(patch)
		if (is_obsolete(patch))
			forget(patch);
	kd_slots_reclaim();
}

/* Set a field of an instruction, undoing any rewrite of it. If it changes, no CPU may run it. */
void kd_patches_set_field(s32 *field, s32 value)
{
	kd_for_each_patch(patch) {
		if (!within((ulong)field, patch->site, patch->site + patch->size) ||
		    is_obsolete(patch))
			continue;
		if (*(s32 *)(patch->old + ((u8 *)field - patch->site)) == value)
			return;
		undo(patch);
	}
	text_poke(field, &value, sizeof(value));
}

/* Forget the rewrites in dead code: later code at the same addresses could pass for them. */
void kd_patches_forget(const u8 *start, const u8 *end)
{
	kd_for_each_patch(patch)
		if (patch->flags & KD_PATCH_REWRITE && within((ulong)patch->site, start, end))
			forget(patch);
}

/* Undo the patches in some code, which no CPU may be running. */
void kd_patches_undo(const u8 *start, const u8 *end)
{
	kd_for_each_patch(patch)
		if (within((ulong)patch->site, start, end))
			undo(patch);
}

/* Undo the patches with KD_PATCH_FOR_COPIES if `flags` is that, or all others. All CPUs stopped. */
void kd_patches_restore(u32 flags)
{
	kd_for_each_patch(patch)
		if ((patch->flags & KD_PATCH_FOR_COPIES) == flags)
			undo(patch);
}

/* A patch counts as changed if a kprobe or another patcher has it. */
void kd_patches_status(struct kd_status *status)
{
	kd_for_each_patch(patch) {
		if (is_obsolete(patch))
			continue;
		status->changed_sites += !is_in_place(patch);
		status->probed_sites += kd_is_probed(patch->site, patch->size);
		if (patch->flags & KD_PATCH_REWRITE)
			status->rewritten++;
		else if (!(patch->flags & (KD_PATCH_CALL | KD_PATCH_DATA)))
			status->patched++;
	}
}

/*
 * Redo or undo patches around kexec and hibernation. Runs on the last CPU with interrupts off,
 * perhaps after a crash, so it takes no lock.
 */
void kd_patches_for_handover(bool on)
{
	kd_for_each_patch(patch)
		if (patch->flags & KD_WHEN_UNTIL_HANDOVER)
			kd_pages_force(patch->site, on ? patch->new : patch->old, patch->size);
}
