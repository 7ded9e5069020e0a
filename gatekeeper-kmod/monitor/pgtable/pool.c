// SPDX-License-Identifier: GPL-2.0
/*
 * Unused pages that have the key of page tables. As in the page allocator, each NUMA node has free
 * lists, and each CPU keeps some of its node's pages and exchanges them in batches. The lists are
 * the core's data, so the core needs no PKRS write to use them. A block on a list has a reference,
 * or memory hotplug would take it for free and wait for ever.
 */
#include "kernel/nodes.h"
#include "kernel/wakers.h"
#include "pks/cpu.h"
#include "pks/pages.h"
#include "heap/heap.h"
#include "heap/pools.h"
#include "pgtable/pgtable.h"

/* In blocks: what a CPU takes from its node or gives back at once, and the most that it keeps. */
#define BATCH(order) ((order) ? 4u : 16u)
#define MOST_PER_CPU(order) (4 * BATCH(order))
/* Blocks that a node keeps for callers that cannot grow the pool, such as a large page's split. */
#define RESERVE 12u
#define REFILLED(order) (RESERVE + BATCH(order))
#define FIRST_CHUNK_ORDER 4
#define LAST_CHUNK_ORDER 9
/* A node's list keeps this many pages, or this share of a node's memory if that is more. */
#define LEAST_SURPLUS 128
#define SURPLUS_SHARE 1024
/* Blocks that are given back for one flush of the TLBs. */
#define TRIMMED 128u

struct node_pool {
	struct kd_free_list lists[KD_TABLE_ORDERS];
	/*
	 * Pages taken from the kernel, less those given back, which include tables from before
	 * apply.
	 */
	long grown;
	bool wants_refill;
} __attribute__((aligned(64)));

extern const ulong _totalram_pages;
void clear_page_erms(void *page);

bool kd_pgtable_pool_on;
static struct node_pool *nodes;

/* Works from any rights: code that a tracer has diverted would otherwise single-step each byte. */
static struct kd_held enter(void)
{
	return KD_SEALS_TABLES ? kd_enter_sealed() : (struct kd_held){ .flags = irq_save() };
}

/* The list functions from here to mark_block() need enter(). */
static void push(struct kd_free_list *list, void **block)
{
	*block = list->first;
	list->first = block;
	WRITE_ONCE(list->count, list->count + 1);
}

static void *pop(struct kd_free_list *list)
{
	void **block = list->first;

	if (block) {
		list->first = *block;
		WRITE_ONCE(list->count, list->count - 1);
	}
	return block;
}

/* `to` must be the caller's alone. A CPU's list is locked before a node's. */
static void move_from(struct kd_free_list *shared, struct kd_free_list *to, u32 count, u32 spared)
{
	if (READ_ONCE(shared->count) <= spared)
		return;
	kd_spin_lock(&shared->locked);
	for (; count && shared->count > spared; count--)
		push(to, pop(shared));
	store_release(shared->locked, false);
}

static void move_to(struct kd_free_list *shared, struct kd_free_list *from, u32 count)
{
	kd_spin_lock(&shared->locked);
	while (count--)
		push(shared, pop(from));
	store_release(shared->locked, false);
}

static void mark_block(void *block, u32 order, enum kd_mark mark)
{
	for (u32 i = 0; KD_SEALS_TABLES && i < 1u << order; i++)
		kd_pgtable_mark(block + i * PAGE_SIZE, mark);
}

/* Check that a block is from the pool, since the core can write the heads of the lists. */
static void *checked(void *block)
{
	if (KD_SEALS_TABLES && block && kd_mark_of(kd_entry_at((ulong)block)) != KD_POOLED)
		panic("kofferdam: the pool of page tables has been overwritten\n");
	return block;
}

/* Zero a block, as the page allocator does on any CPU that has PKS. */
static void clear(void *block, u32 order)
{
	for (u32 i = 0; i < 1u << order; i++) {
		void *page = block + i * PAGE_SIZE;
#if HAS__clear_page_erms
		clear_page_erms(page);
#else
		ulong size = PAGE_SIZE;

		asm volatile("rep stosb" : "+D"(page), "+c"(size) : "a"(0) : "memory");
#endif
	}
}

static bool is_short(const struct node_pool *pool, u32 order)
{
	return READ_ONCE(pool->lists[order].count) < REFILLED(order);
}

static u32 most_kept(u32 order)
{
	ulong pages = _totalram_pages / SURPLUS_SHARE / nr_node_ids;

	return (pages > LEAST_SURPLUS ? pages : LEAST_SURPLUS) >> order;
}

static void take_from_node(struct node_pool *pool, u32 order, struct kd_free_list *to, u32 count,
			   bool may_use_reserve)
{
	move_from(&pool->lists[order], to, count, RESERVE);
	if (!to->count && may_use_reserve)
		move_from(&pool->lists[order], to, 1, 0);
	if (is_short(pool, order) && !READ_ONCE(pool->wants_refill)) {
		WRITE_ONCE(pool->wants_refill, true);
		kd_refill_wake();
	}
}

static void *take(u32 node, u32 order, bool may_use_reserve)
{
	struct kd_free_list one = {}, *own = &kd_cpu(cpu_number())->tables[order];
	void *block;

	if (node != kd_cpu_node()) {
		take_from_node(&nodes[node], order, &one, 1, may_use_reserve);
		return pop(&one);
	}
	kd_spin_lock(&own->locked);
	if (!own->count)
		take_from_node(&nodes[node], order, own, BATCH(order), may_use_reserve);
	block = pop(own);
	store_release(own->locked, false);
	return block;
}

/* A cleared block of this node with one reference, or NULL. Any context but NMI. */
union page *kd_pgtable_pool_take(u32 node, u32 order, enum kd_mark mark, bool may_use_reserve)
{
	struct kd_held held = enter();
	/* A revert sends an interrupt between switching the pool off and emptying the lists. */
	void *block =
		READ_ONCE(kd_pgtable_pool_on) ? checked(take(node, order, may_use_reserve)) : NULL;
	bool is_usable = block && kd_frames_are_sound(page_at((ulong)block), order);

	if (is_usable) {
		clear(block, order);
		mark_block(block, order, mark);
	}
	kd_leave(held);
	return is_usable ? page_at((ulong)block) : NULL;
}

static void give_to_node(u32 node, u32 order, struct kd_free_list *from, u32 count)
{
	struct kd_free_list *list = &nodes[node].lists[order];
	u32 limit = most_kept(order) + (TRIMMED >> order), before = READ_ONCE(list->count);

	move_to(list, from, count);
	if (before + count > limit)
		kd_refill_wake();
}

static void give(union page *page, u32 order)
{
	struct kd_free_list one = {}, *own = &kd_cpu(cpu_number())->tables[order];
	void *block = (void *)page_address(page);
	u32 node = kd_page_node(page);

	mark_block(block, order, KD_POOLED);
	if (READ_ONCE(init_on_free) > 0)
		clear(block, order);
	store_release(page->_refcount, 1);
	if (node != kd_cpu_node()) {
		push(&one, block);
		give_to_node(node, order, &one, 1);
		return;
	}
	kd_spin_lock(&own->locked);
	push(own, block);
	if (own->count > MOST_PER_CPU(order))
		give_to_node(node, order, own, BATCH(order));
	store_release(own->locked, false);
}

/* Accept a freed block with no reference or charge. False if it is no table. Not in an NMI. */
bool kd_pgtable_pool_give(union page *page, u32 order)
{
	/* kd_retag_nothing() ends with an interrupt, so a mark seen now still has its pool. */
	ulong flags = irq_save(), address = page_address(page), next;
	bool is_table = kd_mark_of(kd_walk(address, &next)), is_half = false;

	if (is_table && kd_frames_are_sound(page, order)) {
		struct kd_held held = enter();

		kd_frames_clean(page, order);
		/* The unused half of a root from before apply has no mark. */
		is_half = order && !kd_is_table(address + PAGE_SIZE);
		give(page, order && !is_half);
		kd_leave(held);
	}
	irq_restore(flags);
	if (is_half)
		kd_frames_release(page + 1);
	return is_table;
}

static bool add_chunk(union page *page, u32 size, u32 order)
{
	struct node_pool *pool = &nodes[kd_page_node(page)];
	ulong start = page_address(page);
	struct kd_free_list fresh = {};
	struct kd_held held;

	/* A page with a mark comes back here, whoever frees it. */
	if (!kd_retag_as_tables(start, 1 << size, KD_POOLED)) {
		if (kd_retag(start, PAGE_SIZE << size, KD_KEY_HEAP))
			__free_pages(page, size);
		return false;
	}
	kd_frames_clean(page, size);
	held = enter();
	for (ulong at = 0; at < PAGE_SIZE << size; at += PAGE_SIZE << order) {
		if (at)
			store_release(page_at(start + at)->_refcount, 1);
		push(&fresh, (void *)start + at);
	}
	move_to(&pool->lists[order], &fresh, fresh.count);
	atomic_add(pool->grown, 1 << size);
	kd_leave(held);
	return true;
}

/*
 * Add blocks to a node's list, out of memory that is free anyway: this neither reclaims nor uses
 * the kernel's reserves. Large chunks split fewer large pages. The caller's context must allow key
 * changes.
 */
bool kd_pgtable_pool_grow(u32 node, u32 order)
{
	const u32 gfp = GFP__THISNODE | GFP__NOMEMALLOC | GFP__NOWARN;
	long *users = kd_heap_enter();
	u32 size = FIRST_CHUNK_ORDER;
	union page *page = NULL;
	bool has_grown;

	while (users && size < LAST_CHUNK_ORDER && READ_ONCE(nodes[node].grown) >= 4L << size)
		size++;
	for (size++; users && !page && size-- > order;)
		page = __alloc_pages(gfp, size, node, NULL, 0);
	has_grown = page && add_chunk(page, size, order);
	kd_heap_leave(users);
	return has_grown;
}

/* Refill the nodes that have run short. In the refill thread, or in a walk. */
void kd_pgtable_pool_refill(void)
{
	for (u32 node = 0; READ_ONCE(kd_pgtable_pool_on) && node < nr_node_ids; node++) {
		if (!__atomic_exchange_n(&nodes[node].wants_refill, false, __ATOMIC_RELAXED))
			continue;
		for (u32 order = 0; order < KD_TABLE_ORDERS; order++)
			while (is_short(&nodes[node], order) && kd_pgtable_pool_grow(node, order))
				;
	}
}

/* Free a list's blocks, all but `spared`, until about `most` pages have gone. Sleeps. */
static ulong release(struct kd_free_list *list, u32 order, u32 spared, ulong most)
{
	ulong released = 0;

	for (; released < most && READ_ONCE(list->count) > spared; kd_yield()) {
		struct kd_held held = enter();
		struct kd_free_list taken = {};
		union page *pages = NULL;

		move_from(list, &taken, TRIMMED, spared);
		for (void *block; (block = pop(&taken));) {
			/* Once the pool is off, a revert takes the marks away. */
			union page *page = page_at(
				(ulong)(READ_ONCE(kd_pgtable_pool_on) ? checked(block) : block));

			kd_push_pages(&pages, page, 1 << order);
			atomic_add(nodes[kd_page_node(page)].grown, -(1L << order));
		}
		kd_leave(held);
		released += kd_release_keyed(pages);
	}
	return released;
}

/* In the refill thread. */
long kd_pgtable_pool_work(void)
{
	kd_pgtable_pool_refill();
	for (u32 node = 0; READ_ONCE(kd_pgtable_pool_on) && node < nr_node_ids; node++)
		for (u32 order = 0; order < KD_TABLE_ORDERS; order++) {
			struct kd_free_list *list = &nodes[node].lists[order];

			/* Free in rounds, since others wait for the refill thread too. */
			release(list, order, most_kept(order), 8 * TRIMMED);
			if (READ_ONCE(list->count) > most_kept(order))
				kd_refill_wake();
		}
	return 0;
}

static ulong pages_beyond(const struct kd_free_list *list, u32 order, u32 spared)
{
	ulong count = READ_ONCE(list->count);

	return count > spared ? (count - spared) << order : 0;
}

/* For the shrinker. Reclaim asks this all the time, so it counts no other CPU's lists. */
ulong kd_pgtable_pool_spare(void)
{
	ulong pages = 0;

	for (u32 order = 0; load_acquire(kd_pgtable_pool_on) && order < KD_TABLE_ORDERS; order++) {
		pages += pages_beyond(&kd_cpu(cpu_number())->tables[order], order, 0);
		for (u32 node = 0; node < nr_node_ids; node++)
			pages += pages_beyond(&nodes[node].lists[order], order, REFILLED(order));
	}
	return pages;
}

static ulong release_all(ulong most, bool keeps_reserve)
{
	ulong released = 0;

	for (u32 order = 0; order < KD_TABLE_ORDERS; order++)
		for (u32 node = 0; released < most && node < nr_node_ids; node++)
			released += release(&nodes[node].lists[order], order,
					    keeps_reserve ? REFILLED(order) : 0, most - released);
	for (u32 order = 0; order < KD_TABLE_ORDERS; order++)
		kd_for_each_possible_cpu(cpu)
			if (released < most)
				released += release(&kd_cpu(cpu)->tables[order], order, 0,
						    most - released);
	return released;
}

ulong kd_pgtable_pool_shrink(ulong most)
{
	return load_acquire(kd_pgtable_pool_on) ? release_all(most, true) : 0;
}

/* These three need kd_lock. */
int kd_pgtable_pool_start(void)
{
	kd_set(nodes, kd_core_memory(nr_node_ids * sizeof(*nodes)));
	if (!nodes)
		return -ENOMEM;
	for (u32 node = 0; node < nr_node_ids; node++)
		nodes[node].wants_refill = kd_node_has_memory(node);
	kd_set(kd_pgtable_pool_on, true);
	kd_pgtable_pool_refill();
	/* Wait for tasks that got an unkeyed table, and were preempted before linking it. */
	synchronize_rcu_tasks();
	return 0;
}

void kd_pgtable_pool_stop(void)
{
	kd_set(kd_pgtable_pool_on, false);
}

/* Call once no page has a mark, so that none can be on its way here. Tables in use stay. */
void kd_pgtable_pool_dissolve(void)
{
	kd_unkeyed_tables_forget();
	if (nodes)
		release_all(~0UL, false);
	vfree(nodes);
	nodes = NULL;
}

/* Only while the pool is on. */
ulong kd_pgtable_pool_bytes(void)
{
	ulong pages = 0;

	for (u32 order = 0; order < KD_TABLE_ORDERS; order++) {
		for (u32 node = 0; node < nr_node_ids; node++)
			pages += pages_beyond(&nodes[node].lists[order], order, 0);
		kd_for_each_possible_cpu(cpu)
			pages += pages_beyond(&kd_cpu(cpu)->tables[order], order, 0);
	}
	return pages * PAGE_SIZE;
}
