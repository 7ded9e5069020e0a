// SPDX-License-Identifier: GPL-2.0
/*
 * Per-CPU caches in front of the pools. Each CPU has a short free list for each heap, so a block
 * that is freed and taken again touches nothing that another CPU uses. A CPU's lock comes before a
 * pool's.
 */
#include "kernel/wakers.h"
#include "pks/pages.h"
#include "pks/strict/level.h"
#include "heap/chunk.h"
#include "heap/heap.h"

#define BLOCKS 13
#define MOST_PAGES 48
/* How many pages are taken from a pool at once, and how many lose their key with one flush. */
#define REFILL 8
#define BATCH 512

/* Blocks of one pool, the oldest first. */
struct free_list {
	union page *blocks[BLOCKS];
	u8 orders[BLOCKS], count, pages;
	u16 node;
};

struct cpu_lists {
	/* Other CPUs take this lock only to drain the lists. */
	bool locked;
	ulong free_pages, returned_pages;
	/* Freed pages whose key must change: those of no chunk, and those that were handed over. */
	union page *returned;
	struct free_list heaps[KD_HEAPS];
} __attribute__((aligned(64)));

/* The array has the monitor's key. */
static struct cpu_lists *cpus;

#define for_each_cpu(cpu) kd_for_each(cpu, cpus, cpus + nr_cpu_ids)

static struct cpu_lists *lock_own(void)
{
	struct cpu_lists *cpu = &cpus[cpu_number()];

	kd_spin_lock(&cpu->locked);
	return cpu;
}

static void append(struct cpu_lists *cpu, struct free_list *list, union page *block, u32 order)
{
	list->blocks[list->count] = block;
	list->orders[list->count++] = order;
	list->pages += 1 << order;
	cpu->free_pages += 1 << order;
}

static void cut(struct cpu_lists *cpu, struct free_list *list, u32 first, u32 count)
{
	for (u32 i = first; i < first + count; i++) {
		list->pages -= 1 << list->orders[i];
		cpu->free_pages -= 1 << list->orders[i];
	}
	list->count -= count;
	for (u32 i = first; i < list->count; i++) {
		list->blocks[i] = list->blocks[i + count];
		list->orders[i] = list->orders[i + count];
	}
}

/* Move the oldest blocks to their pool. */
static void spill(struct cpu_lists *cpu, struct free_list *list, u32 count)
{
	if (count)
		kd_pool_insert(list->blocks, list->orders, count);
	cut(cpu, list, 0, count);
}

static union page *take_listed(struct cpu_lists *cpu, u32 heap, u32 node, u32 order)
{
	struct free_list *list = &cpu->heaps[heap];
	union page *fresh[REFILL];
	u32 count;

	for (u32 i = list->node == node ? list->count : 0; i--;)
		if (list->orders[i] == order) {
			union page *block = list->blocks[i];

			cut(cpu, list, i, 1);
			return block;
		}
	if (list->node != node || list->count + REFILL > BLOCKS + 1 ||
	    list->pages + REFILL > MOST_PAGES)
		spill(cpu, list, list->count);
	list->node = node;
	count = kd_pool_remove(heap, node, order, fresh, REFILL >> order ?: 1);
	while (count > 1)
		append(cpu, list, fresh[--count], order);
	return count ? *fresh : NULL;
}

static union page *take(u32 heap, u32 node, u32 order, bool may_hand_over)
{
	struct kd_held held = enter_pools();
	struct cpu_lists *cpu = lock_own();
	union page *page = take_listed(cpu, heap, node, order);

	store_release(cpu->locked, false);
	if (page && kd_is_private_key(heap))
		kd_chunk_allow_hand_over(page, order, may_hand_over);
	kd_leave(held);
	return page && kd_frames_are_sound(page, order) ? page : NULL;
}

/* A block with no reference, for kd_frames_prepare() or an offer; or NULL. It never sleeps. */
union page *kd_pool_take(u32 heap, u32 node, u32 order)
{
	return take(heap, node, order, false);
}

static ulong settle(struct cpu_lists *cpu, ulong *freed);

/*
 * Like kd_pool_take(), but grows the pool if the flags allow. On failure it asks the refill thread
 * for more, and returns NULL.
 */
union page *kd_pool_get(u32 heap, u32 node, u32 order, u32 gfp)
{
	bool may_hand_over = kd_is_private_key(heap) && kd_may_retag(gfp);
	struct kd_held held;
	union page *page;
	ulong freed = 0;

	if (order > KD_POOL_ORDER)
		return NULL;
	/* A caller that hands pages over faster than the refill thread rekeys them must help. */
	do {
		if ((page = take(heap, node, order, may_hand_over)))
			return page;
	} while ((may_hand_over && settle(&cpus[cpu_number()], &freed)) ||
		 kd_pool_grow(heap, node, order, gfp));
	held = enter_pools();
	kd_pool_note_miss(heap, node, order);
	kd_leave(held);
	return NULL;
}

static void give(struct cpu_lists *cpu, union page *page, u32 order)
{
	/* Once the heaps are off, the chunks of the blocks on a list may have lost their keys. */
	struct chunk *chunk = kd_heap_is_on() ? kd_chunk_of(page_address(page)) : NULL;
	struct free_list *list = chunk ? &cpu->heaps[chunk->heap] : NULL;

	if (!chunk || !kd_chunk_end_use(chunk, page, order)) {
		if (!cpu->returned)
			kd_refill_wake();
		kd_push_pages(&cpu->returned, page, 1 << order);
		cpu->returned_pages += 1 << order;
		return;
	}
	/* A list is for the node that its CPU last took from. */
	if (!list->count)
		list->node = chunk->node;
	if (list->node != chunk->node) {
		kd_pool_insert(&page, &(u8){ order }, 1);
		return;
	}
	while (list->count == BLOCKS || list->pages + (1 << order) > MOST_PAGES)
		spill(cpu, list, (list->count + 1) / 2);
	append(cpu, list, page, order);
}

/*
 * Accept a freed block that has no reference or charge left, and in which some page has a
 * compartment's key. The caller is inside kd_heap_enter(), or has had interrupts off since it saw
 * that key: kd_retag_nothing() ends with an interrupt, so the pools are still there.
 */
void kd_pool_give(union page *page, u32 order)
{
	struct cpu_lists *cpu;
	struct kd_held held;

	if (!kd_frames_are_sound(page, order))
		return;
	kd_frames_clean(page, order);
	held = enter_pools();
	/* init_on_free is a static key, whose first member is its count. */
	if (READ_ONCE(init_on_free) > 0)
		memset((void *)page_address(page), 0, PAGE_SIZE << order);
	cpu = lock_own();
	give(cpu, page, order);
	store_release(cpu->locked, false);
	kd_leave(held);
}

/*
 * Put a batch of a CPU's returned pages back into their chunks, or give them to the kernel and add
 * them to `freed`. Returns the size of the batch. Needs a context that may sleep.
 */
static ulong settle(struct cpu_lists *cpu, ulong *freed)
{
	union page *batch = NULL, *released = NULL, *kept = NULL;
	struct kd_held held;
	ulong count = 0;

	if (!READ_ONCE(cpu->returned))
		return 0;
	held = enter_pools();
	kd_spin_lock(&cpu->locked);
	for (; cpu->returned && count < BATCH; count++)
		kd_push_pages(&batch, kd_pop_page(&cpu->returned), 1);
	cpu->returned_pages -= count;
	store_release(cpu->locked, false);
	kd_leave(held);
	while (batch) {
		union page *page = kd_pop_page(&batch);
		const struct chunk *chunk = KD_STRICT ? kd_chunk_of(page_address(page)) : NULL;

		if (chunk)
			kd_rekey(page_address(page), chunk->heap);
		kd_push_pages(chunk ? &kept : &released, page, 1);
	}
	if (kept && !released)
		flush_tlb_all();
	*freed += kd_release_keyed(released);
	while (kept) {
		union page *page = kd_pop_page(&kept);

		held = enter_pools();
		kd_pool_insert(&page, &(u8){ 0 }, 1);
		kd_leave(held);
	}
	return count;
}

/* Call settle() for about `most` returned pages. Returns how many have gone to the kernel. */
ulong kd_returned_settle(ulong most)
{
	ulong done = 0, freed = 0, count;

	for_each_cpu(cpu) for (; done < most && (count = settle(cpu, &freed)); kd_yield()) done +=
		count;
	return freed;
}

ulong kd_returned_pages(void)
{
	ulong pages = 0;

	for_each_cpu(cpu) pages += READ_ONCE(cpu->returned_pages);
	return pages;
}

ulong kd_free_lists_pages(void)
{
	ulong pages = 0;

	for_each_cpu(cpu) pages += READ_ONCE(cpu->free_pages);
	return pages;
}

void kd_free_lists_drain(void)
{
	for_each_cpu(cpu) if (READ_ONCE(cpu->free_pages))
	{
		struct kd_held held = enter_pools();

		kd_spin_lock(&cpu->locked);
		kd_for_each(list, cpu->heaps, cpu->heaps + KD_HEAPS)
			spill(cpu, list, list->count);
		store_release(cpu->locked, false);
		kd_leave(held);
	}
}

/* Free the listed pages, once no page has a key. Their chunks count them as in use. */
void kd_free_lists_dissolve(void)
{
	for_each_cpu(cpu)
	{
		kd_for_each(list, cpu->heaps, cpu->heaps + KD_HEAPS)
			for (u32 i = 0; i < list->count; i++)
				kd_for_each(page, list->blocks[i],
					    list->blocks[i] + (1 << list->orders[i]))
					kd_frames_release(page);
		for (; cpu->returned; kd_yield())
			kd_frames_release(kd_pop_page(&cpu->returned));
		memset(cpu, 0, sizeof(*cpu));
	}
}

int kd_free_lists_init(void)
{
	return (cpus = vzalloc(nr_cpu_ids * sizeof(*cpus))) ? 0 : -ENOMEM;
}

bool kd_free_lists_key(void)
{
	return kd_retag((ulong)cpus, nr_cpu_ids * sizeof(*cpus), KD_KEY_MONITOR);
}

void kd_free_lists_exit(void)
{
	vfree(cpus);
}
