// SPDX-License-Identifier: GPL-2.0
/* The virtual key of each page frame. Valid only while the page has a shared or evicted key. */
#include "pks/pages.h"
#include "pks/vkeys/vkeys.h"

#define LEAF_FRAMES (PAGE_SIZE / sizeof(u16))

extern const ulong max_possible_pfn;

/* The array and its leaves have the core's key. */
static u16 **leaves;
static ulong leaf_count;

/* These two need kd_lock, and that no page has a shared key or KD_KEY_EVICTED. */
int kd_owners_start(void)
{
	ulong count = (max_possible_pfn > max_pfn ? max_possible_pfn : max_pfn) / LEAF_FRAMES + 1;

	kd_set(leaves, kd_core_memory(count * sizeof(*leaves)));
	kd_set(leaf_count, leaves ? count : 0);
	return leaves ? kd_regions_start() : -ENOMEM;
}

void kd_owners_dissolve(void)
{
	ulong count = leaf_count;

	kd_regions_dissolve();
	leaf_count = 0;
	kd_for_each(leaf, leaves, leaves + count)
		vfree(*leaf);
	vfree(leaves);
	leaves = NULL;
}

/* The caller may be a file system or a block driver. */
static bool add_leaf(u16 **slot)
{
	union task_struct *task = current_task();
	u32 had = task->flags & PF_MEMALLOC_NOIO;
	u16 *leaf, *none = NULL;

	task->flags |= PF_MEMALLOC_NOIO;
	leaf = kd_core_memory(PAGE_SIZE);
	task->flags = (task->flags & ~PF_MEMALLOC_NOIO) | had;
	if (leaf && !__atomic_compare_exchange_n(slot, &none, leaf, false, __ATOMIC_RELEASE,
						 __ATOMIC_RELAXED))
		kd_core_memory_free(leaf, PAGE_SIZE);
	return leaf;
}

/* Record the owner of pages before they get its key. They are mapped, and the caller's. Sleeps. */
bool kd_owners_record(ulong start, ulong size, u32 vkey)
{
	for (ulong at = start; at < start + size; at += PAGE_SIZE) {
		ulong frame = (kd_direct_address(at) - page_offset_base) / PAGE_SIZE;
		u16 **slot = &leaves[frame / LEAF_FRAMES];

		if (frame / LEAF_FRAMES >= leaf_count || (!load_acquire(*slot) && !add_leaf(slot)))
			return false;
		WRITE_ONCE((*slot)[frame % LEAF_FRAMES], vkey);
	}
	return true;
}

/* The virtual key recorded for a frame, or 0. Any context. */
u32 kd_owner_of_frame(ulong frame)
{
	const u16 *leaf = frame / LEAF_FRAMES < load_acquire(leaf_count)
				  ? load_acquire(leaves[frame / LEAF_FRAMES])
				  : NULL;

	return leaf ? READ_ONCE(leaf[frame % LEAF_FRAMES]) : 0;
}
