// SPDX-License-Identifier: GPL-2.0
/* The table of every change that the monitor has made to code, or is about to. */
#include "monitor.h"

#define MARGIN (KD_LONGEST_SEQUENCE - 1)

/* More than all drivers of a distribution have together. */
#define PORT_INPUTS 512

/* A row is free if it has no site. A patch that is not planned has a slot, or is of an `ins`. */
static struct kd_patch patches[KD_PLANNED_PATCHES + KD_SLOTS + PORT_INPUTS];
static struct kd_patch *patches_end = patches;

#define kd_for_each_patch(patch)                            \
	kd_for_each(patch, patches, READ_ONCE(patches_end)) \
		if (READ_ONCE(patch->site))

void *get_kprobe(const void *address);

/* A patch that changes nothing yet. */
void kd_patch_init(struct kd_patch *patch, u8 *site, u32 size, u32 flags)
{
	*patch = (struct kd_patch){ .site = site, .size = size, .flags = flags };
	memcpy(patch->old, site, size);
	memcpy(patch->new, site, size);
}

/* Point the distance at `field` to a target. Does that leave no sequence in or across the patch? */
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

/* Reach the target by way of a slot, so that the distance is another. */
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

void kd_patch_add(const struct kd_patch *patch)
{
	struct kd_patch *row = patches;

	while (row->site)
		if (++row == patches + ARRAY_SIZE(patches))
			return;
	*row = *patch;
	if (row == patches_end)
		store_release(patches_end, row + 1);
}

/* The function that a call reaches, if call depth tracking has sent it to a thunk. Reads code. */
const u8 *kd_past_thunk(const u8 *target)
{
#if KD_CALL_THUNK_SIZE
	extern const u8 skl_call_thunk_template[];
	/* `sarq $5, %gs:COUNTER`; the distance to that, before the last byte, varies. */
	const u32 opcode_size = KD_CALL_THUNK_SIZE - sizeof(s32) - 1;
	u8 code[KD_CALL_THUNK_SIZE];

	if (kd_tracks_call_depth() && !copy_from_kernel_nofault(code, target, sizeof(code)) &&
	    !memcmp(code, skl_call_thunk_template, opcode_size))
		return target + KD_CALL_THUNK_SIZE;
#endif
	return target;
}

/* Has a kprobe, armed or not, a copy of these bytes? An optimised one takes five. Any context. */
bool kd_is_probed(const u8 *site, u32 size)
{
	bool found = false;

#if HAS__get_kprobe
	__rcu_read_lock();
	for (const u8 *address = site - (BRANCH_SIZE - 1); address < site + size; address++)
		found |= get_kprobe(address) != NULL;
	__rcu_read_unlock();
#endif
	return found;
}

static bool holds(const struct kd_patch *patch, const u8 *bytes)
{
	u8 code[KD_PATCH_SIZE];

	return !copy_from_kernel_nofault(code, patch->site, patch->size) &&
	       !memcmp(code, bytes, patch->size);
}

/* Mended code can be freed, or written anew as a static call is. Nothing then leads to its slot. */
static bool is_obsolete(const struct kd_patch *patch)
{
	return patch->flags & KD_PATCH_MEND && patch->written && !holds(patch, patch->new) &&
	       !kd_is_probed(patch->site, patch->size);
}

/* Needs only readable code. Without text_mutex, the answer may be out of date. */
bool kd_patches_within(const u8 *start, const u8 *end, u32 having, u32 lacking)
{
	kd_for_each_patch(patch)
		if (patch->site < end && patch->site + patch->size > start &&
		    (patch->flags & (having | lacking)) == having && !is_obsolete(patch))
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

/* No CPU may be running the code. */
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
	if (patch->slot)
		kd_slot_retire(patch->slot);
	WRITE_ONCE(patch->site, NULL);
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

/* All CPUs stopped. The slots stay as they are, since tasks may be in them. */
void kd_patches_restore(void)
{
	kd_for_each_patch(patch) {
		if (!is_obsolete(patch))
			put(patch, patch->old);
		forget(patch);
	}
}

/* A patch counts as changed if a kprobe or another patcher has it. */
void kd_patches_status(struct kd_status *status)
{
	kd_for_each_patch(patch) {
		if (is_obsolete(patch))
			continue;
		status->changed_sites += !holds(patch, patch->new);
		status->probed_sites += kd_is_probed(patch->site, patch->size);
		if (patch->flags & KD_PATCH_MEND)
			status->mended++;
		else if (!(patch->flags & (KD_PATCH_CALL | KD_PATCH_DATA)))
			status->patched++;
	}
}

/* On the last running CPU, with interrupts off, and perhaps after a crash: it takes no lock. */
void kd_patches_for_handover(bool on)
{
	kd_for_each_patch(patch)
		if (patch->flags & KD_WHEN_UNTIL_HANDOVER)
			kd_pages_force(patch->site, on ? patch->new : patch->old, patch->size);
}
