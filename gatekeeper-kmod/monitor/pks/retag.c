// SPDX-License-Identifier: GPL-2.0
/*
 * Keys on heap pages. Unlike pages.c, this takes no lock, since it runs inside allocations and
 * their reclaim: each caller owns the pages that it changes.
 */
#include "pks/filter.h"
#include "pks/pages.h"
#include "pks/sealed_tables/settle.h"
#include "pks/vkeys/vkeys.h"

#define PF_WQ_WORKER 0x00000020
#define WQ_MEM_RECLAIM (1 << 3)
#define LARGEST_LEAF_SHIFT 30

union workqueue_struct {
	MEMBER(workqueue_struct, flags, u32);
};

union pool_workqueue {
	MEMBER(pool_workqueue, wq, union workqueue_struct *);
};

union worker {
	MEMBER(worker, current_pwq, union pool_workqueue *);
};

void *kthread_data(union task_struct *task);
void flush_tlb_kernel_range(ulong start, ulong end);

static bool is_reclaim_worker(union task_struct *task)
{
	const union worker *worker = task->flags & PF_WQ_WORKER ? kthread_data(task) : NULL;

	return worker && worker->current_pwq && worker->current_pwq->wq->flags & WQ_MEM_RECLAIM;
}

/*
 * Can a key be changed for a caller that allocates with these flags? A change waits for a work
 * queue that reclaim must not depend on. The flags alone are not trusted: wrong flags can go
 * unnoticed, since they do no harm on a stock kernel's fast path.
 */
bool kd_may_retag(u32 gfp)
{
	const u32 needed = GFP__DIRECT_RECLAIM | GFP__IO;

	return (gfp & (needed | GFP__NOMEMALLOC)) == needed && kd_can_sleep() &&
	       !(current_task()->flags & (PF_MEMALLOC | PF_MEMALLOC_NOIO)) &&
	       !is_reclaim_worker(current_task());
}

/* Splitting a large page allocates, and the caller may be a file system or a block driver. */
static bool change_bits(ulong start, u32 count, u64 set, u64 clear, bool split)
{
	union task_struct *task = current_task();
	u32 had = task->flags & PF_MEMALLOC_NOIO, previous = kd_open_tables();
	/* The kernel may change this copy. */
	ulong address = start;
	int error;

	task->flags |= PF_MEMALLOC_NOIO;
	error = change_page_attr_set_clr(&address, count, set, clear, split, 0, NULL);
	task->flags = (task->flags & ~PF_MEMALLOC_NOIO) | had;
	kd_pgtables_settle(start, count);
	kd_filter_follow(start, count * PAGE_SIZE);
	kofferdam_close(previous);
	return !error;
}

static bool change(ulong start, u32 count, u32 key, bool split)
{
	u64 bits = (u64)kd_mapped_key(key) << PTE_KEY_SHIFT;

	if (kd_is_vkey(key) && !kd_owners_record(start, count * PAGE_SIZE, key))
		return false;
	return change_bits(start, count, bits, KD_OUR_BITS & ~bits, split);
}

/*
 * Give pages a key, in the direct map too. Sleeps. After a failure some pages may have the key.
 * Large pages are split, so that taking the key off later needs no memory.
 */
bool kd_retag(ulong start, ulong size, u32 key)
{
	return change(start, PAGE_ALIGN(size) / PAGE_SIZE, key, key != KD_KEY_HEAP);
}

/* Give unkeyed pages the key of page tables, and a mark. Sleeps. */
bool kd_retag_as_tables(ulong start, u32 count, enum kd_mark mark)
{
	u64 bits = (u64)KD_KEY_TABLES << PTE_KEY_SHIFT | (u64)mark << KD_MARK_SHIFT;

	return change_bits(start, count, bits, KD_OUR_BITS & ~bits, true);
}

/* Give a page an entry of its own, and keep its key. The caller need not own the page. Sleeps. */
bool kd_retag_split(ulong address)
{
	return change_bits(address, 1, 0, 0, true);
}

/* Change a page's key with no TLB flush, so `to` must allow all that `from` does. Any context. */
bool kd_retag_lazily(ulong address, u32 from, u32 to)
{
	u32 level, previous;
	u64 *entry = lookup_address(address, &level), was;
	bool is_done;

	if (!entry || level != ENUM__pg_level__PG_LEVEL_4K)
		return false;
	was = (READ_ONCE(*entry) & ~PTE_KEY_MASK) | (u64)from << PTE_KEY_SHIFT;
	previous = kd_open_tables();
	is_done = __atomic_compare_exchange_n(entry, &was, was ^ (u64)(from ^ to) << PTE_KEY_SHIFT,
					      false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
	kofferdam_close(previous);
	return is_done;
}

/* Like kd_retag(), but keeps large pages whole if it can. A device's key ends with its mapping. */
bool kd_retag_range(ulong start, ulong size, u32 key)
{
	return change(start, PAGE_ALIGN(size) / PAGE_SIZE, key, false);
}

/* Copy the direct map's keys to a new mapping of the same pages, if hooks/aliases.c could not. */
void kd_retag_alias(ulong start, ulong size)
{
	bool changed = false;

	for (ulong address = start; address < start + size; address += PAGE_SIZE) {
		u32 level, key;
		u64 *entry = lookup_address(address, &level);

		if (!entry || level != ENUM__pg_level__PG_LEVEL_4K || !(*entry & PTE_PRESENT))
			continue;
		key = kd_mapped_key(kd_key_at(page_offset_base + (*entry & PTE_FRAME)));
		if (key >= KD_KEY_FIRST_COMPARTMENT && !kd_key_of(*entry)) {
			__atomic_fetch_or(entry, (u64)key << PTE_KEY_SHIFT, __ATOMIC_RELAXED);
			changed = true;
		}
	}
	if (!changed)
		return;
	kd_filter_follow(start, size);
	flush_tlb_kernel_range(start, start + size);
}

/* If `keys` is 0, clear the entry's key and mark. Otherwise evict it if its key is in that mask. */
static bool strip(u64 *entry, u32 keys)
{
	u64 was = READ_ONCE(*entry);

	_Static_assert(KD_KEY_EVICTED == KD_KEYS - 1, "it is set by setting all bits");
	if (!keys)
		return was & KD_OUR_BITS &&
		       __atomic_fetch_and(entry, ~KD_OUR_BITS, __ATOMIC_RELAXED);
	/* The page's owner may be unmapping it, or taking the key off. */
	while (keys >> kd_key_of(was) & 1)
		if (__atomic_compare_exchange_n(entry, &was, was | PTE_KEY_MASK, false,
						__ATOMIC_RELAXED, __ATOMIC_RELAXED))
			return true;
	return false;
}

/* Interrupts off, which keeps the tables from being freed. Returns the next address to visit. */
static ulong strip_from(ulong address, u32 keys, bool *found)
{
	ulong entry;

	asm volatile("mov %%cr3, %0" : "=r"(entry));
	for (u32 shift = top_level_shift();; shift -= LEVEL_BITS) {
		u64 *table = (u64 *)(page_offset_base + (entry & PTE_FRAME));
		u64 *slot = &table[address >> shift & (LEVEL_ENTRIES - 1)];
		bool is_leaf;

		if (shift == PAGE_SHIFT) {
			kd_for_each(each, table, table + LEVEL_ENTRIES)
				*found |= strip(each, keys);
			return (address | (LEVEL_ENTRIES * PAGE_SIZE - 1)) + 1;
		}
		entry = READ_ONCE(*slot);
		is_leaf = shift <= LARGEST_LEAF_SHIFT && entry & PTE_LARGE;
		if (is_leaf)
			*found |= strip(slot, keys);
		if (is_leaf || !(entry & PTE_PRESENT))
			return (address | ((1UL << shift) - 1)) + 1;
	}
}

static bool strip_between(ulong address, ulong end, u32 keys)
{
	bool found = false;

	while (address && address < end) {
		ulong flags = irq_save();
		u32 previous = kd_open_tables();

		address = strip_from(address, keys, &found);
		kofferdam_close(previous);
		irq_restore(flags);
		kd_yield();
	}
	return found;
}

/* Leave no key or mark in the direct map or in vmalloc's space. This cannot fail. */
void kd_retag_nothing(void)
{
	/* Repeat: a large page that is split meanwhile copies its key to entries already passed. */
	for (bool found = true; found; flush_tlb_all())
		found = strip_between(page_offset_base, (ulong)vmemmap_base, 0);
}

/* Give KD_KEY_EVICTED to the pages in a range that have `key`. Returns whether any had. */
bool kd_retag_evicted(ulong start, ulong end, u32 key)
{
	return strip_between(start, end, 1 << key);
}

/* Allocate zeroed memory with the core's key. Sleeps. */
void *kd_core_memory(ulong size)
{
	void *memory = vzalloc(size);

	if (!memory || kd_retag((ulong)memory, size, KD_KEY_CORE))
		return memory;
	kd_core_memory_free(memory, size);
	return NULL;
}

void kd_core_memory_free(void *memory, ulong size)
{
	if (kd_retag((ulong)memory, size, KD_KEY_HEAP))
		vfree(memory);
}
