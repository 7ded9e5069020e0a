// SPDX-License-Identifier: GPL-2.0
/*
 * Pages that have their key already, since a key cannot be changed in atomic context. They come in
 * chunks, whose first and last page have the monitor's key: an overflow ends there, and the first
 * holds the chunk's record. The keeper holds a reserve, and gives back what is not needed.
 */
#include "chunk.h"

#define FIRST_CHUNK_ORDER 4
/* Free pages in a pool: it grows below the first, and keeps no idle chunk above the second. */
#define RESERVE 6
#define SURPLUS 24
#define BATCH 32

/* A chunk is on the list for the order of its largest free block, or on one of these. */
enum {
	IDLE = KD_POOL_ORDER + 1,
	FULL,
	LISTS,
};

static struct pool {
	bool locked, wants_keeper;
	ulong pages, free;
	/* A bit for each order that a caller has gone without. */
	u32 missed;
	struct list_head lists[LISTS];
	/* Pages of no chunk that have been freed, through lru.next. */
	union page *returned;
	/* Likewise, those that had been handed over. They await the pool's key. */
	union page *strayed;
} pools[KD_HEAPS];

struct held {
	ulong flags;
	u32 rights;
	/* The keeper has work to do. */
	bool wake;
};

union page *alloc_pages(u32 gfp, u32 order);

/* From any rights, in any context but an NMI. */
static struct pool *lock(u32 key, struct held *held)
{
	held->wake = false;
	held->flags = irq_save();
	held->rights = kd_seize_monitor();
	kd_spin_lock(&pools[key].locked);
	return &pools[key];
}

static void unlock(struct pool *pool, const struct held *held)
{
	pool->wants_keeper |= held->wake;
	store_release(pool->locked, false);
	kofferdam_close(held->rights);
	if (held->wake)
		kd_keeper_wake();
	irq_restore(held->flags);
}

static u64 bits(u32 first, u32 count)
{
	return ~0UL >> (64 - count) << first;
}

static u32 usable(const struct chunk *chunk)
{
	return (1 << chunk->order) - 2;
}

/* A bit at the start of each free, aligned block. */
static u64 blocks(const struct chunk *chunk, u32 order)
{
	u64 found = chunk->free;

	for (u32 size = 1; size < 1u << order; size *= 2)
		found &= found >> size & ~0UL / bits(0, 2 * size);
	return found;
}

static void file(struct pool *pool, struct chunk *chunk)
{
	u32 list = 0;

	if (!chunk->free)
		list = FULL;
	else if (chunk->free == bits(1, usable(chunk)))
		list = IDLE;
	else
		while (list < KD_POOL_ORDER && blocks(chunk, list + 1))
			list++;
	list_add(&chunk->list, &pool->lists[list]);
}

static void mark_free(struct pool *pool, struct chunk *chunk, u64 pages, long count)
{
	chunk->free ^= pages;
	pool->free += count;
	list_del(&chunk->list);
	file(pool, chunk);
}

static struct chunk *with_block(struct pool *pool, u32 order)
{
	for (u32 list = order; list <= IDLE; list++)
		kd_list_for_each(chunk, struct chunk, &pool->lists[list], list)
			if (blocks(chunk, order))
				return chunk;
	return NULL;
}

static union page *take(u32 key, u32 order, bool is_patient)
{
	struct held held;
	struct pool *pool = lock(key, &held);
	struct chunk *chunk = pool->lists->next ? with_block(pool, order) : NULL;
	union page *page = NULL;

	if (chunk) {
		u32 first = __builtin_ctzl(blocks(chunk, order));
		u64 block = bits(first, 1 << order);

		mark_free(pool, chunk, block, -(1 << order));
		chunk->patient = is_patient ? chunk->patient | block : chunk->patient & ~block;
		page = page_at((ulong)chunk) + first;
	}
	held.wake = pool->free < RESERVE;
	unlock(pool, &held);
	return page && kd_frames_are_sound(page, order) ? page : NULL;
}

/* A block with no reference, for kd_frames_prepare() or an offer; or NULL. It never sleeps. */
union page *kd_pool_take(u32 key, u32 order)
{
	return take(key, order, false);
}

static bool reclaim(u32 key, bool keyed);

/* That, and the pool grows for it; or else the keeper has such a block ready for the next time. */
union page *kd_pool_get(u32 key, u32 order, u32 gfp)
{
	bool is_patient = KD_STRICT && kd_may_retag(gfp);
	union page *page;
	struct held held;
	struct pool *pool;

	if (order > KD_POOL_ORDER)
		return NULL;
	/* Whoever hands pages over faster than the keeper takes them back has to help. */
	do {
		if ((page = take(key, order, is_patient)))
			return page;
	} while ((is_patient && reclaim(key, true)) || kd_pool_grow(key, order, gfp));
	pool = lock(key, &held);
	pool->missed |= 1 << order;
	held.wake = true;
	unlock(pool, &held);
	return NULL;
}

static bool has_surplus(const struct pool *pool)
{
	const struct chunk *idle = (void *)pool->lists[IDLE].next - offsetof(struct chunk, list);

	return !list_empty(&pool->lists[IDLE]) && pool->free >= SURPLUS + usable(idle);
}

static void push(union page **list, union page *page, u32 count)
{
	kd_for_each(each, page, page + count) {
		each->lru.next = (void *)*list;
		*list = each;
	}
}

/* Returns whether the keeper has work to do. */
static bool give_to_chunk(struct pool *pool, struct chunk *chunk, union page *page, u32 count)
{
	u64 pages = bits(page - page_at((ulong)chunk), count);

	for (u32 i = 0; KD_STRICT && i < count; i++)
		*tag_in(chunk, page_address(page + i)) = 0;
	for (u64 handed = chunk->handed & pages; handed; handed &= handed - 1, count--)
		push(&pool->strayed, page_at((ulong)chunk) + __builtin_ctzl(handed), 1);
	mark_free(pool, chunk, pages & ~chunk->handed, count);
	return pool->strayed || has_surplus(pool);
}

/* Take a block with no reference or charge left. False if it has no compartment's key. */
bool kd_pool_give(union page *page, u32 order)
{
	/* kd_retag_nothing() ends with an interrupt, so a key that is seen now has its pool. */
	ulong flags = irq_save(), address = page_address(page);
	u32 key = kd_holder_at(address);
	struct chunk *chunk = kd_chunk_of(address);
	struct held held;
	struct pool *pool;

	if (key >= KD_KEY_FIRST_COMPARTMENT && kd_frames_are_sound(page, order)) {
		kd_frames_clean(page, order);
		pool = lock(chunk ? chunk->heap : key, &held);
		if (!chunk)
			push(&pool->returned, page, 1 << order);
		held.wake = !chunk || give_to_chunk(pool, chunk, page, 1 << order);
		unlock(pool, &held);
	}
	irq_restore(flags);
	return key >= KD_KEY_FIRST_COMPARTMENT;
}

/*
 * Give a private page the shared key until its block is freed. That can be done in a fault, since
 * a CPU that remembers the old key merely faults again.
 */
bool kd_pool_hand_over(ulong address, u32 key)
{
	struct chunk *chunk;
	struct held held;
	struct pool *pool;
	bool is_done;
	u64 page;

	if (preempt_count() & PREEMPT_NMI)
		return false;
	pool = lock(key, &held);
	chunk = kd_chunk_of(address);
	page = chunk ? bits((address - (ulong)chunk) / PAGE_SIZE, 1) & chunk->patient : 0;
	/* A page that has been freed has no tag. */
	is_done = page && chunk->heap == key && *tag_in(chunk, address & PAGE_MASK) &&
		  kd_retag_lazily(address, key, key + 1);
	if (is_done)
		chunk->handed |= page;
	unlock(pool, &held);
	return is_done;
}

/* The chunk is on no list, and none of it is in use. Taking a key off splits nothing. */
static void release_chunk(ulong start, u32 order)
{
	u32 previous = kd_open(KD_RIGHTS_MONITOR);

	((struct chunk *)start)->mark = 0;
	kofferdam_close(previous);
	kd_retag(start, PAGE_SIZE << order, KD_KEY_HEAP);
	if (!kd_frames_are_sound(page_at(start), order))
		return;
	memset((void *)start, 0, PAGE_SIZE << order);
	__free_pages(page_at(start), order);
}

static bool add_chunk(u32 key, union page *page, u32 order)
{
	ulong start = page_address(page), last = start + (PAGE_SIZE << order) - PAGE_SIZE;
	struct chunk *chunk = (void *)start;
	struct held held;
	struct pool *pool;

	if (!kd_retag(start + PAGE_SIZE, last - start - PAGE_SIZE, kd_heap_key(key)) ||
	    !kd_retag(start, PAGE_SIZE, KD_KEY_MONITOR) ||
	    !kd_retag(last, PAGE_SIZE, KD_KEY_MONITOR)) {
		release_chunk(start, order);
		return false;
	}
	for (u32 i = 1; i < 1u << order; i++)
		kd_frames_clean(page + i, 0);
	pool = lock(key, &held);
	memset(chunk, 0, PAGE_SIZE);
	chunk->order = order;
	chunk->heap = key;
	store_release(chunk->mark, MARK ^ start);
	chunk->free = bits(1, usable(chunk));
	pool->pages += 1 << order;
	pool->free += usable(chunk);
	file(pool, chunk);
	unlock(pool, &held);
	return true;
}

/* Add a chunk that has a block of this order. A small pool gets a small chunk. */
bool kd_pool_grow(u32 key, u32 order, u32 gfp)
{
	u32 least = order + GUARD_ORDERS, size = FIRST_CHUNK_ORDER;

	if (!kd_may_retag(gfp))
		return false;
	while (size < least || (size < LARGEST_CHUNK_ORDER && pools[key].pages >= 4u << size))
		size++;
	/* Memory is reclaimed only for the smallest that will do, and never by the OOM killer. */
	for (gfp = (gfp & GFP_KERNEL) | GFP__NOWARN | GFP__NORETRY; size >= least; size--) {
		union page *page =
			alloc_pages(size > least ? gfp & ~GFP__DIRECT_RECLAIM : gfp, size);

		if (page)
			return add_chunk(key, page, size);
	}
	return false;
}

void kd_pool_prime(u32 heap)
{
	if (!pools[heap].pages)
		kd_pool_grow(heap, 0, GFP_KERNEL);
}

ulong kd_pool_bytes(u32 key)
{
	return (READ_ONCE(pools[key].pages) + READ_ONCE(pools[kd_closed_heap(key)].pages)) *
	       PAGE_SIZE;
}

static bool trim(u32 key)
{
	struct held held;
	struct pool *pool = lock(key, &held);
	struct chunk *chunk = (void *)pool->lists[IDLE].next - offsetof(struct chunk, list);
	bool surplus = has_surplus(pool);

	if (surplus) {
		list_del(&chunk->list);
		pool->pages -= 1 << chunk->order;
		pool->free -= usable(chunk);
	}
	unlock(pool, &held);
	if (surplus)
		release_chunk((ulong)chunk, chunk->order);
	return surplus;
}

/* Pages that have kept their key are left for the next time. */
static bool release_returned(u32 key, bool keyed)
{
	union page *batch[BATCH];
	struct held held;
	struct pool *pool = lock(key, &held);
	u32 count = 0;

	for (; pool->returned && count < BATCH; pool->returned = (void *)pool->returned->lru.next)
		batch[count++] = pool->returned;
	unlock(pool, &held);
	if (keyed && count && !kd_retag_pages(batch, count)) {
		pool = lock(key, &held);
		while (count)
			push(&pool->returned, batch[--count], 1);
		unlock(pool, &held);
	}
	kd_for_each(page, batch, batch + count)
		kd_frames_release(*page);
	return count;
}

/* Put one strayed page back into its chunk; or with no keys, give it to the kernel. */
static bool reclaim(u32 key, bool keyed)
{
	struct held held;
	struct pool *pool = lock(key, &held);
	union page *page = pool->strayed;
	struct chunk *chunk;
	bool has_key;

	if (page)
		pool->strayed = (void *)page->lru.next;
	unlock(pool, &held);
	if (!page || !keyed) {
		if (page)
			kd_frames_release(page);
		return page;
	}
	has_key = kd_retag(page_address(page), PAGE_SIZE, key);
	chunk = kd_chunk_of(page_address(page));
	page->lru.next = NULL;
	pool = lock(key, &held);
	if (has_key && chunk) {
		u64 bit = bits(page - page_at((ulong)chunk), 1);

		chunk->handed &= ~bit;
		mark_free(pool, chunk, bit, 1);
	} else {
		push(&pool->strayed, page, 1);
	}
	unlock(pool, &held);
	return has_key && chunk;
}

static void refill(u32 key)
{
	struct held held;
	struct pool *pool = lock(key, &held);
	u32 order = pool->missed ? 31 - __builtin_clz(pool->missed) : 0;
	/* Reclaim must not wait for a file system that is waiting for the keeper's stacks. */
	u32 gfp = KD_STRICT ? GFP_KERNEL & ~GFP__FS : GFP_KERNEL;
	bool lacks = pool->missed && !with_block(pool, order);

	pool->missed = 0;
	unlock(pool, &held);
	if (lacks)
		kd_pool_grow(key, order, gfp);
	while (pool->pages && READ_ONCE(pool->free) < RESERVE && kd_pool_grow(key, 0, gfp))
		;
}

/* A busy pool must not keep the keeper from the others, nor from the stacks. */
static void tend(u32 key)
{
	u32 left = BATCH;
	struct held held;
	struct pool *pool = lock(key, &held);

	pool->wants_keeper = false;
	unlock(pool, &held);
	while (left && (release_returned(key, true) || reclaim(key, true) || trim(key)))
		left--;
	if (!left) {
		lock(key, &held);
		held.wake = true;
		unlock(pool, &held);
	}
	refill(key);
}

/* In the keeper. Returns in how many jiffies it is due again, or 0. */
long kd_pools_tend(void)
{
	for (u32 key = KD_KEY_FIRST_COMPARTMENT; key < KD_HEAPS; key++)
		if (READ_ONCE(pools[key].wants_keeper))
			tend(key);
	return 0;
}

/* This and kd_pools_dissolve() need kd_lock. */
void kd_pools_start(void)
{
	u32 previous = kd_open(KD_RIGHTS_MONITOR);

	kd_for_each(pool, pools, pools + KD_HEAPS)
		kd_for_each(list, pool->lists, pool->lists + LISTS)
			list_init(list);
	kofferdam_close(previous);
}

/* The pages of a chunk that are in use are ordinary ones now, and are freed as such. */
static void break_up(struct chunk *chunk)
{
	union page *first = page_at((ulong)chunk);
	u32 count = 1 << chunk->order;
	u64 unused = chunk->free | 1UL << (count - 1);

	for (u32 i = 1; i < count; i++)
		if (unused >> i & 1)
			kd_frames_release(first + i);
	memset(chunk, 0, PAGE_SIZE);
	__free_pages(first, 0);
}

/* No page has a key any more, so none can be on its way here. */
void kd_pools_dissolve(void)
{
	for (u32 key = KD_KEY_FIRST_COMPARTMENT; key < KD_HEAPS; key++) {
		struct pool *pool = &pools[key];

		while (release_returned(key, false) || reclaim(key, false))
			;
		kd_for_each(list, pool->lists, pool->lists + LISTS)
			while (list->next && !list_empty(list)) {
				struct chunk *chunk =
					(void *)list->next - offsetof(struct chunk, list);

				list_del(&chunk->list);
				break_up(chunk);
			}
		pool->pages = pool->free = pool->missed = 0;
	}
}
