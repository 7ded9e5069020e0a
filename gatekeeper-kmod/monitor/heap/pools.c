// SPDX-License-Identifier: GPL-2.0
/*
 * Pages that have their key already, since a key cannot be put on a large page in atomic context.
 * Each heap has a pool of chunks for each NUMA node. The refill thread keeps a reserve in each
 * pool, and gives back what has gone unused for a while; the shrinker gives back the rest.
 */
#include "kernel/wakers.h"
#include "pks/pages.h"
#include "heap/chunk.h"
#include "heap/heap.h"
#include "heap/strict/private.h"

#define FIRST_CHUNK_ORDER 4
/* A reserve starts at LEAST_RESERVE pages, plus one for each CPU of a node up to this limit. */
#define LEAST_RESERVE 6
#define MOST_RESERVE_CPUS 56
/* A reserve grows by what callers failed to get, up to this fraction of a node's memory. */
#define MOST_RESERVE_PART 256
/* Free pages beyond the reserve that are not worth giving back. */
#define SURPLUS 18
#define IDLE_MILLISECONDS 4000
/* Freed pages gather for this long, so that one TLB flush serves many. */
#define GATHER_MILLISECONDS 10
#define RETRY_MILLISECONDS 100
#define BATCH 1024
/* A free block of this order has pages that no page in use needs as its guard. */
#define SHEDDING_ORDER 2

/* A chunk is on the list for the order of its largest free block, or on one of these. */
enum {
	IDLE = KD_POOL_ORDER + 1,
	FULL,
	LISTS,
};

struct pool {
	bool locked, wants_refill;
	/* The refill thread knows that the pool has a surplus. */
	bool is_watched;
	ulong pages, free, reserve;
	/* The low-water mark of `free` in the refill thread's current period. */
	ulong least_free;
	/* What callers failed to get since the last refill: pages, and a bit for each order. */
	ulong shortfall;
	u32 missed;
	/* After a failure to grow, the pool does not try again until this timer ends. */
	struct kd_timer retry;
	struct list_head lists[LISTS];
} __attribute__((aligned(64)));

/* The array has the monitor's key. */
static struct pool *pools;

#define POOLS (KD_HEAPS * nr_node_ids)
#define for_each_pool(pool) kd_for_each(pool, pools, pools + POOLS)

static struct pool *pool_of(u32 heap, u32 node)
{
	return &pools[heap * nr_node_ids + node];
}

static struct kd_held lock(struct pool *pool)
{
	struct kd_held held = enter_pools();

	kd_spin_lock(&pool->locked);
	return held;
}

static void unlock(struct pool *pool, struct kd_held held)
{
	store_release(pool->locked, false);
	kd_leave(held);
}

static ulong least_reserve(void)
{
	u32 cpus = nr_cpu_ids / nr_online_nodes;

	return LEAST_RESERVE + (cpus < MOST_RESERVE_CPUS ? cpus : MOST_RESERVE_CPUS);
}

static u32 count_bits(u64 bits)
{
	u32 count = 0;

	for (; bits; bits &= bits - 1)
		count++;
	return count;
}

/* A bit at the start of each free, aligned block. */
static u64 blocks_in(const struct chunk *chunk, u32 order)
{
	u64 found = chunk->free;

	for (u32 size = 1; size < 1u << order; size *= 2)
		found &= found >> size & ~0UL / bits(0, 2 * size);
	return found;
}

static void add_to_list(struct pool *pool, struct chunk *chunk)
{
	u32 list = 0;

	if (!chunk->free)
		list = FULL;
	else if (!used_in(chunk))
		list = IDLE;
	else
		while (list < KD_POOL_ORDER && blocks_in(chunk, list + 1))
			list++;
	list_add(&chunk->list, &pool->lists[list]);
}

static void mark_free(struct pool *pool, struct chunk *chunk, u64 pages, long count)
{
	chunk->free ^= pages;
	pool->free += count;
	list_del(&chunk->list);
	add_to_list(pool, chunk);
}

static struct chunk *first_on(const struct pool *pool, u32 list)
{
	const struct list_head *head = &pool->lists[list];

	return list_empty(head) ? NULL : (void *)head->next - offsetof(struct chunk, list);
}

static struct chunk *with_block(struct pool *pool, u32 order)
{
	for (u32 list = order; list <= IDLE; list++)
		kd_list_for_each(chunk, struct chunk, &pool->lists[list], list)
			if (blocks_in(chunk, order))
				return chunk;
	return NULL;
}

static bool may_grow(struct pool *pool)
{
	kd_timer_ends(&pool->retry);
	return !pool->retry.due;
}

static void ask_for_refill(struct pool *pool)
{
	if (pool->wants_refill || !may_grow(pool))
		return;
	WRITE_ONCE(pool->wants_refill, true);
	kd_refill_wake();
}

/* Take up to `most` blocks, and return how many. Only the first may come out of the reserve. */
u32 kd_pool_remove(u32 heap, u32 node, u32 order, union page **blocks, u32 most)
{
	struct pool *pool = pool_of(heap, node);
	struct chunk *chunk;
	u32 count = 0;

	kd_spin_lock(&pool->locked);
	while (count < most && (!count || pool->free >= pool->reserve + (1 << order)) &&
	       (chunk = with_block(pool, order))) {
		u32 first = __builtin_ctzl(blocks_in(chunk, order));

		mark_free(pool, chunk, bits(first, 1 << order), -(1 << order));
		blocks[count++] = page_at((ulong)chunk) + first;
	}
	if (pool->free < pool->least_free)
		pool->least_free = pool->free;
	if (pool->free < pool->reserve)
		ask_for_refill(pool);
	store_release(pool->locked, false);
	return count;
}

/* The first chunk of a list, if the pool would still have `kept` free pages without it; or NULL. */
static struct chunk *dispensable(const struct pool *pool, u32 list, ulong kept)
{
	struct chunk *chunk = first_on(pool, list);

	return chunk && pool->free >= kept + count_bits(chunk->free) ? chunk : NULL;
}

static bool has_surplus(const struct pool *pool)
{
	return dispensable(pool, IDLE, pool->reserve + SURPLUS);
}

static void watch(struct pool *pool)
{
	if (pool->is_watched || !has_surplus(pool))
		return;
	WRITE_ONCE(pool->is_watched, true);
	kd_refill_wake();
}

/* Put back one or more blocks, all of the same pool. */
void kd_pool_insert(union page *const *blocks, const u8 *orders, u32 count)
{
	struct chunk *chunk = kd_chunk_of(page_address(*blocks));
	struct pool *pool = pool_of(chunk->heap, chunk->node);

	kd_spin_lock(&pool->locked);
	for (u32 i = 0; i < count; i++) {
		chunk = i ? kd_chunk_of(page_address(blocks[i])) : chunk;
		mark_free(pool, chunk, bits_of(chunk, blocks[i], orders[i]), 1 << orders[i]);
	}
	watch(pool);
	store_release(pool->locked, false);
}

/* A caller that cannot grow the pool got nothing. Have the refill thread prepare for the next. */
void kd_pool_note_miss(u32 heap, u32 node, u32 order)
{
	struct pool *pool = pool_of(heap, node);

	kd_spin_lock(&pool->locked);
	if (may_grow(pool)) {
		pool->missed |= 1 << order;
		pool->shortfall += 1 << order;
		ask_for_refill(pool);
	}
	store_release(pool->locked, false);
}

/* A small pool gets a small chunk. */
static struct chunk *new_chunk(u32 heap, u32 node, u32 order, u32 gfp)
{
	u32 least = order + GUARD_ORDERS, size = FIRST_CHUNK_ORDER;
	ulong pages = READ_ONCE(pool_of(heap, node)->pages);

	while (size < least || (size < LARGEST_CHUNK_ORDER && pages >= 4u << size))
		size++;
	/* Reclaim only for the smallest chunk that will do, and never call the OOM killer. */
	gfp = (gfp & GFP_KERNEL) | GFP__NOWARN | GFP__NORETRY | GFP__THISNODE;
	for (; size >= least; size--) {
		union page *first = __alloc_pages(size > least ? gfp & ~GFP__DIRECT_RECLAIM : gfp,
						  size, node, NULL, 0);

		if (first)
			return kd_chunk_make(first, size, heap, node);
	}
	return NULL;
}

/* Add a chunk that has a block of this order, if a caller with these flags can. */
bool kd_pool_grow(u32 heap, u32 node, u32 order, u32 gfp)
{
	struct pool *pool = pool_of(heap, node);
	struct chunk *chunk;
	struct kd_held held;

	if (!kd_may_retag(gfp) || kd_timer_left(&pool->retry) > 1)
		return false;
	chunk = new_chunk(heap, node, order, gfp);
	held = lock(pool);
	if (chunk) {
		pool->pages += 1 << chunk->order;
		pool->free += count_bits(chunk->free);
		add_to_list(pool, chunk);
	} else if (!order) {
		kd_timer_start(&pool->retry, RETRY_MILLISECONDS);
	}
	unlock(pool, held);
	return chunk;
}

/* Fill the minimum reserve now, if `gfp` allows: the next request's flags may not. */
void kd_pool_prime(u32 heap, u32 node, u32 gfp)
{
	while (READ_ONCE(pool_of(heap, node)->free) < least_reserve() &&
	       kd_pool_grow(heap, node, 0, gfp))
		;
}

/* The size of the pools of both heaps of a key, on all nodes. */
ulong kd_pool_bytes(u32 key)
{
	ulong pages = 0;

	for (u32 node = 0; node < nr_node_ids; node++)
		pages += READ_ONCE(pool_of(key, node)->pages) +
			 READ_ONCE(pool_of(kd_closed_heap(key), node)->pages);
	return pages * PAGE_SIZE;
}

/* Move a chunk's spare pages to `released`, and return how many. Needs the pool's lock. */
static u32 shed(struct pool *pool, struct chunk *chunk, union page **released)
{
	bool stays = used_in(chunk);
	u32 count;

	list_del(&chunk->list);
	pool->free -= count_bits(chunk->free);
	pool->pages -= count = kd_chunk_shed(chunk, released);
	if (stays) {
		pool->free += count_bits(chunk->free);
		add_to_list(pool, chunk);
	}
	return count;
}

static void refill(struct pool *pool)
{
	u32 heap = (pool - pools) / nr_node_ids, node = (pool - pools) % nr_node_ids;
	ulong most = max_pfn / nr_online_nodes / MOST_RESERVE_PART;
	/* Reclaim must not wait for a file system that is waiting for the refill thread. */
	u32 gfp = GFP_KERNEL & ~GFP__FS, order, left = BATCH >> LARGEST_CHUNK_ORDER;
	struct kd_held held = lock(pool);
	bool lacks;

	order = pool->missed ? 31 - __builtin_clz(pool->missed) : 0;
	lacks = pool->missed && !with_block(pool, order);
	if (pool->reserve < most)
		pool->reserve += pool->shortfall < most - pool->reserve ? pool->shortfall
									: most - pool->reserve;
	pool->shortfall = pool->missed = 0;
	WRITE_ONCE(pool->wants_refill, false);
	unlock(pool, held);
	if (lacks)
		kd_pool_grow(heap, node, order, gfp);
	while (left && READ_ONCE(pool->free) < READ_ONCE(pool->reserve) &&
	       kd_pool_grow(heap, node, 0, gfp))
		left--;
	/* A busy pool must not keep the refill thread from the others. */
	if (!left) {
		held = lock(pool);
		ask_for_refill(pool);
		unlock(pool, held);
	}
}

/* Give back the idle chunks that the pool has not needed at any time in the period. */
static void trim(struct pool *pool)
{
	for (bool is_done = false; !is_done; kd_yield()) {
		union page *released = NULL;

		for (u32 count = 0; count < BATCH && !is_done;) {
			struct kd_held held = lock(pool);
			ulong needed =
				pool->free > pool->least_free ? pool->free - pool->least_free : 0;
			struct chunk *chunk =
				dispensable(pool, IDLE, needed + pool->reserve + SURPLUS);

			if (chunk) {
				pool->least_free -= count_bits(chunk->free);
				count += shed(pool, chunk, &released);
			} else {
				WRITE_ONCE(pool->is_watched, has_surplus(pool));
				is_done = true;
			}
			unlock(pool, held);
		}
		kd_release_keyed(released);
	}
}

static bool is_any_watched(void)
{
	for_each_pool(pool) if (READ_ONCE(pool->is_watched)) return true;
	return false;
}

static void begin_period(void)
{
	/* A single page on a CPU's list would keep its whole chunk. */
	kd_free_lists_drain();
	for_each_pool(pool) if (READ_ONCE(pool->pages))
	{
		struct kd_held held = lock(pool);

		pool->least_free = pool->free;
		unlock(pool, held);
	}
}

/* In the refill thread. Returns the jiffies until the next call, or 0. */
long kd_pools_work(void)
{
	static struct kd_timer period __core_writes, gathering __core_writes;
	bool is_behind = kd_unkeyed_work();

	for_each_pool(pool) if (READ_ONCE(pool->wants_refill)) refill(pool);
	if (kd_timer_ends(&gathering))
		kd_returned_settle(kd_returned_pages());
	if (!gathering.due && (is_behind || kd_returned_pages()))
		kd_timer_start(&gathering, GATHER_MILLISECONDS);
	if (kd_timer_ends(&period))
		for_each_pool(pool) if (READ_ONCE(pool->is_watched)) trim(pool);
	if (!period.due && is_any_watched()) {
		begin_period();
		kd_timer_start(&period, IDLE_MILLISECONDS);
	}
	return kd_timer_left(gathering.due ? &gathering : &period);
}

/* This and kd_pools_shrink() are for the shrinker, and count in pages. */
ulong kd_pools_spare(void)
{
	ulong pages = kd_returned_pages() + kd_free_lists_pages(), kept = least_reserve() + SURPLUS;

	for_each_pool(pool)
	{
		ulong free = READ_ONCE(pool->free);

		pages += free > kept ? free - kept : 0;
	}
	return pages;
}

/* Shed chunks from one of a pool's lists. Returns how many pages were added to `released`. */
static ulong shed_from(struct pool *pool, u32 list, ulong most, union page **released)
{
	ulong count = 0;

	for (bool has_more = true; has_more && count < most && !list_empty(&pool->lists[list]);) {
		struct kd_held held = lock(pool);
		struct chunk *chunk = dispensable(pool, list, least_reserve());

		if ((has_more = chunk))
			count += shed(pool, chunk, released);
		/* Lower the reserve, or the refill thread would take these pages again. */
		if (chunk && pool->reserve > pool->free)
			pool->reserve = pool->free;
		unlock(pool, held);
	}
	return count;
}

ulong kd_pools_shrink(ulong most)
{
	ulong freed = kd_returned_settle(most), count = 0;
	union page *released = NULL;

	if (freed < most)
		kd_free_lists_drain();
	for (u32 list = IDLE; list >= SHEDDING_ORDER; list--)
		for_each_pool(pool) if (freed + count < most) count +=
			shed_from(pool, list, most - freed - count, &released);
	return freed + kd_release_keyed(released);
}

static void reset(struct pool *pool)
{
	*pool = (struct pool){ .reserve = least_reserve() };
	kd_for_each(list, pool->lists, pool->lists + LISTS)
		list_init(list);
}

int kd_pools_init(void)
{
	if (!(pools = vzalloc(POOLS * sizeof(*pools))))
		return -ENOMEM;
	for_each_pool(pool) reset(pool);
	return kd_free_lists_init();
}

void kd_pools_exit(void)
{
	kd_free_lists_exit();
	vfree(pools);
}

/* This and kd_pools_dissolve() need kd_lock. */
int kd_pools_start(void)
{
	return kd_retag((ulong)pools, POOLS * sizeof(*pools), KD_KEY_MONITOR) && kd_free_lists_key()
		       ? 0
		       : -ENOMEM;
}

/* Call once no page has a key, so that none can be on its way back to a pool. */
void kd_pools_dissolve(void)
{
	kd_free_lists_dissolve();
	for_each_pool(pool)
	{
		for (u32 list = 0; list < LISTS; list++)
			for (struct chunk *chunk; (chunk = first_on(pool, list)); kd_yield()) {
				list_del(&chunk->list);
				kd_chunk_break_up(chunk);
			}
		reset(pool);
	}
}
