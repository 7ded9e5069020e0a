// SPDX-License-Identifier: GPL-2.0
/*
 * Pages that the kernel has given a strict compartment where no key could be put on them, as when
 * its pool is empty in atomic context. Their owner is recorded until they are freed. The fault
 * handler emulates or single-steps the owner's writes to them, until the refill thread has keyed
 * them.
 */
#include "kernel/wakers.h"
#include "pks/pages.h"
#include "events/ring.h"
#include "heap/strict/private.h"

/* No block of the page allocator spans two leaves. */
#define LEAF_FRAMES 2048
/* A frame's record is 0, or its key with one of these. */
#define KEY_MASK (KD_KEYS - 1)
#define WAITING 0x20
#define CHANGING 0x40
#define KEYED 0x80

struct leaf {
	/* A leaf with WAITING frames is on `listed`, for the refill thread. */
	struct leaf *next;
	bool is_listed;
	ulong start;
	u8 records[LEAF_FRAMES];
};

extern const ulong max_possible_pfn;

union page *alloc_pages(u32 gfp, u32 order);

/* Leaves are in the general heap, which no strict compartment can write, and stay until exit. */
static struct leaf **leaves;
static ulong leaf_count;
static struct leaf *listed __core_writes;

static struct leaf **slot_of(ulong address)
{
	ulong index = (address - page_offset_base) / PAGE_SIZE / LEAF_FRAMES;

	return index < leaf_count ? &leaves[index] : NULL;
}

static u8 *record_in(struct leaf *leaf, ulong address)
{
	return &leaf->records[(address - leaf->start) / PAGE_SIZE];
}

static u8 *record_of(ulong address)
{
	struct leaf **slot = slot_of(address), *leaf = slot ? load_acquire(*slot) : NULL;

	return leaf ? record_in(leaf, address) : NULL;
}

/* The caller has just got memory, perhaps the last that it may have; so this uses the reserves. */
static struct leaf *leaf_for(ulong address)
{
	struct leaf **slot = slot_of(address), *found = slot ? load_acquire(*slot) : NULL, *leaf;
	union page *page;

	if (found || !slot || !(page = alloc_pages(KD_GFP_LAST_RESORT | GFP__ZERO, 0)))
		return found;
	leaf = (void *)page_address(page);
	leaf->start = page_offset_base + (slot - leaves) * LEAF_FRAMES * PAGE_SIZE;
	if (__atomic_compare_exchange_n(slot, &found, leaf, false, __ATOMIC_ACQ_REL,
					__ATOMIC_ACQUIRE))
		return leaf;
	__free_pages(page, 0);
	return found;
}

/* Put a leaf on `listed`. Returns false if it was there already. */
static bool enlist(struct leaf *leaf)
{
	if (READ_ONCE(leaf->is_listed) ||
	    __atomic_exchange_n(&leaf->is_listed, true, __ATOMIC_SEQ_CST))
		return false;
	leaf->next = READ_ONCE(listed);
	while (!__atomic_compare_exchange_n(&listed, &leaf->next, leaf, false, __ATOMIC_RELEASE,
					    __ATOMIC_RELAXED))
		;
	return true;
}

/*
 * Key a frame if it is waiting and has an entry of its own. Returns false if it still waits. The
 * next frame must be keyed first: a store that begins on a keyed page and faults on the next would
 * be refused.
 */
static bool try_key(struct leaf *leaf, u32 index)
{
	u8 *record = &leaf->records[index], was = load_acquire(*record);
	bool is_done = true;
	ulong flags;

	if (!(was & WAITING))
		return true;
	if (index + 1 < LEAF_FRAMES && load_acquire(record[1]) & (WAITING | CHANGING))
		return false;
	/* Whoever frees the page waits for this, in kd_unkeyed_forget(). */
	flags = irq_save();
	if (__atomic_compare_exchange_n(record, &was, (was & KEY_MASK) | CHANGING, false,
					__ATOMIC_ACQUIRE, __ATOMIC_RELAXED)) {
		is_done = kd_rekey(leaf->start + index * PAGE_SIZE, was & KEY_MASK);
		store_release(*record, (was & KEY_MASK) | (is_done ? KEYED : WAITING));
	}
	irq_restore(flags);
	return is_done;
}

/*
 * Whole pages of the direct map, or of an area of vmalloc's, are to have this key, which is not a
 * private one. Any context but an NMI, between kd_heap_enter() and kd_heap_leave().
 */
void kd_unkeyed_add(ulong start, ulong size, u32 key)
{
	for (ulong at = start + size - PAGE_SIZE; at >= start; at -= PAGE_SIZE) {
		ulong direct = kd_direct_address(at);
		struct leaf *leaf = leaf_for(direct);

		if (at != direct)
			kd_rekey(at, key);
		if (!leaf) {
			kd_notice(
				"%s: no memory is left to record a page as its own; its writes there will be refused",
				kd_key_name(key));
			continue;
		}
		/* The refill thread takes a leaf off `listed` before it reads the records. */
		__atomic_store_n(record_in(leaf, direct), key | WAITING, __ATOMIC_SEQ_CST);
		if (!try_key(leaf, record_in(leaf, direct) - leaf->records) && enlist(leaf))
			kd_refill_wake();
	}
}

/* The key that has been recorded for the page at an address, or 0. Any context. */
u32 kd_unkeyed_key(ulong address)
{
	const u8 *record = in_direct_map(address) || in_vmalloc_space(address)
				   ? record_of(kd_direct_address(address))
				   : NULL;

	return record ? READ_ONCE(*record) & KEY_MASK : 0;
}

/* Give a new mapping of pages the keys that have been recorded for them. */
void kd_unkeyed_alias(ulong start, ulong size)
{
	u32 key;

	for (ulong at = start; in_vmalloc_space(at) && at < start + size; at += PAGE_SIZE)
		if ((key = kd_unkeyed_key(at)))
			kd_rekey(at, key);
}

/* A block is being freed. Returns whether any of it has a key by now. Interrupts off. */
bool kd_unkeyed_forget(const union page *page, u32 order)
{
	bool has_key = false;

	kd_for_each(each, page, page + (1 << order)) {
		u8 *record = record_of(page_address(each)), was;

		do
			was = record ? READ_ONCE(*record) & ~CHANGING : 0;
		while (was && !__atomic_compare_exchange_n(record, &was, 0, false, __ATOMIC_ACQUIRE,
							   __ATOMIC_RELAXED));
		has_key |= kd_key_at(page_address(each)) >= KD_KEY_FIRST_COMPARTMENT;
	}
	return has_key;
}

/* In the refill thread. Returns whether any frame is left waiting. */
bool kd_unkeyed_work(void)
{
	struct leaf *next = __atomic_exchange_n(&listed, NULL, __ATOMIC_ACQUIRE);
	bool is_behind = false;

	if (!next)
		return false;
	for (struct leaf *leaf; (leaf = next); kd_yield()) {
		next = leaf->next;
		__atomic_store_n(&leaf->is_listed, false, __ATOMIC_SEQ_CST);
		for (u32 i = LEAF_FRAMES; i--;)
			if (!try_key(leaf, i) &&
			    !(kd_retag_split(leaf->start + i * PAGE_SIZE) && try_key(leaf, i))) {
				enlist(leaf);
				is_behind = true;
				break;
			}
	}
	/* Until this flush, other compartments may write the pages through stale TLB entries. */
	flush_tlb_all();
	return is_behind;
}

int kd_unkeyed_init(void)
{
	ulong count = (max_possible_pfn > max_pfn ? max_possible_pfn : max_pfn) / LEAF_FRAMES + 1;

	leaves = vzalloc(count * sizeof(*leaves));
	leaf_count = leaves ? count : 0;
	return leaves ? 0 : -ENOMEM;
}

/* Call once no page has a key, and the refill thread has stopped. */
void kd_unkeyed_dissolve(void)
{
	listed = NULL;
	kd_for_each(leaf, leaves, leaves + leaf_count)
		if (*leaf) {
			(*leaf)->is_listed = false;
			memset((*leaf)->records, 0, LEAF_FRAMES);
		}
}

void kd_unkeyed_exit(void)
{
	kd_for_each(leaf, leaves, leaves + leaf_count)
		if (*leaf)
			__free_pages(page_at((ulong)*leaf), 0);
	vfree(leaves);
}
