// SPDX-License-Identifier: GPL-2.0
/*
 * A chunk is a run of pages that have a heap's key, between guard pages that have the monitor's. An
 * overflow stops at a guard page. The first guard page holds the struct chunk.
 */
#include "pks/pages.h"
#include "pks/strict/level.h"
#include "pks/vkeys/vkeys.h"
#include "heap/chunk.h"
#include "heap/heap.h"

/* The chunk around an address of the direct map, or NULL. Any context, with no lock. */
struct chunk *kd_chunk_of(ulong address)
{
	u32 level;
	const u64 *entry = lookup_address(address, &level);

	if (!entry || level != ENUM__pg_level__PG_LEVEL_4K)
		return NULL;
	for (u32 order = GUARD_ORDERS; order <= LARGEST_CHUNK_ORDER; order++) {
		struct chunk *chunk = (void *)(address & PAGE_MASK << order);
		u32 index = (address - (ulong)chunk) / PAGE_SIZE;
		u64 first = READ_ONCE(*(entry - index));

		if (first & PTE_PRESENT && kd_key_of(first) == KD_KEY_MONITOR &&
		    chunk->mark == (MARK ^ (ulong)chunk) && chunk->order == order &&
		    !(READ_ONCE(chunk->gone) >> index & 1))
			return chunk;
	}
	return NULL;
}

/* Turn a block from the page allocator into a chunk, or free it and return NULL. Sleeps. */
struct chunk *kd_chunk_make(union page *first, u32 order, u32 heap, u32 node)
{
	ulong start = page_address(first), size = PAGE_SIZE << order;
	u32 key = kd_heap_key(heap), count = 1 << order, previous;
	struct chunk *chunk = (void *)start;

	/* The strictest key goes on first, so that all CPUs are interrupted only once. */
	if ((kd_is_vkey(key) && !kd_owners_record(start, size, key)) ||
	    !kd_retag(start, size, KD_KEY_MONITOR)) {
		if (kd_retag(start, size, KD_KEY_HEAP))
			__free_pages(first, order);
		return NULL;
	}
	previous = kd_open(KD_RIGHTS_MONITOR);
	memset(chunk, 0, PAGE_SIZE);
	chunk->order = order;
	chunk->heap = heap;
	chunk->node = node;
	chunk->free = bits(1, count - 2);
	chunk->guards = bits(0, count) & ~chunk->free;
	store_release(chunk->mark, MARK ^ start);
	kofferdam_close(previous);
	previous = kd_open_tables();
	for (u32 i = 1; i < count - 1; i++)
		kd_rekey(start + i * PAGE_SIZE, kd_mapped_key(key));
	kofferdam_close(previous);
	for (u32 i = 1; i < count; i++)
		kd_frames_clean(first + i, 0);
	return chunk;
}

static u64 next_to(u64 pages)
{
	return pages << 1 | pages >> 1;
}

/*
 * Put the pages that a chunk can spare on a list for kd_release_keyed(), and return how many. An
 * idle chunk goes whole. A chunk in use keeps its first page, and a guard page between each page in
 * use and the kernel's memory. Needs its pool's lock.
 */
u32 kd_chunk_shed(struct chunk *chunk, union page **released)
{
	u64 used = used_in(chunk), going = chunk->free | chunk->guards, guards = 0;
	u32 count = 0;

	if (used) {
		going &= ~(next_to(used) | 1);
		guards = chunk->free & ~going &
			 next_to(going | chunk->gone | ~bits(0, 1 << chunk->order));
	} else {
		WRITE_ONCE(chunk->mark, 0);
	}
	WRITE_ONCE(chunk->gone, chunk->gone | going);
	chunk->free &= ~(going | guards);
	chunk->guards = (chunk->guards & ~going) | guards;
	for (; guards; guards &= guards - 1)
		kd_rekey((ulong)chunk + __builtin_ctzl(guards) * PAGE_SIZE, KD_KEY_MONITOR);
	for (; going; going &= going - 1, count++)
		kd_push_pages(released, page_at((ulong)chunk) + __builtin_ctzl(going), 1);
	return count;
}

/* Free a chunk's unused pages, once no page has a key. Those in use are ordinary pages by then. */
void kd_chunk_break_up(struct chunk *chunk)
{
	union page *first = page_at((ulong)chunk);

	for (u64 unused = chunk->free | chunk->guards; unused; unused &= unused - 1)
		kd_frames_release(first + __builtin_ctzl(unused));
}

/* Record whether a newly allocated private block may be handed over. Needs enter_pools(). */
void kd_chunk_allow_hand_over(union page *page, u32 order, bool is_allowed)
{
	struct chunk *chunk = kd_chunk_of(page_address(page));
	u64 block = bits_of(chunk, page, order);

	kd_spin_lock(&chunk->locked);
	chunk->may_hand_over =
		is_allowed ? chunk->may_hand_over | block : chunk->may_hand_over & ~block;
	store_release(chunk->locked, false);
}

/*
 * A block has been freed. Returns false if some of it was handed over, and so lacks the chunk's
 * key. Needs enter_pools().
 */
bool kd_chunk_end_use(struct chunk *chunk, union page *page, u32 order)
{
	bool has_key = true;

	if (!KD_STRICT)
		return true;
	kd_spin_lock(&chunk->locked);
	kd_for_each(each, page, page + (1 << order)) {
		*tag_in(chunk, page_address(each)) = 0;
		has_key &= !kd_is_private_key(chunk->heap) ||
			   kd_key_at(page_address(each)) == chunk->heap;
	}
	store_release(chunk->locked, false);
	return has_key;
}

/*
 * Hand a private page over to the core: give it the compartment's open key until its block is
 * freed. This is safe in a fault, since a CPU with the old key in its TLB merely faults again.
 */
bool kd_pool_hand_over(ulong address, u32 key)
{
	struct chunk *chunk = kd_chunk_of(address);
	struct kd_held held;
	bool is_done;

	if (preempt_count() & PREEMPT_NMI || !chunk || chunk->heap != key)
		return false;
	held = enter_pools();
	kd_spin_lock(&chunk->locked);
	/* A page that has been freed has no tag. */
	is_done = chunk->may_hand_over & bits_of(chunk, page_at(address), 0) &&
		  *tag_in(chunk, address & PAGE_MASK) && kd_retag_lazily(address, key, key + 1);
	store_release(chunk->locked, false);
	kd_leave(held);
	return is_done;
}

bool kd_is_guard_page(ulong address)
{
	return in_direct_map(address) && kd_key_at(address) == KD_KEY_MONITOR &&
	       kd_chunk_of(address);
}

/* Is the address on a page of a closed heap? Any address may be passed. */
bool kd_is_closed_heap(ulong address)
{
	const struct chunk *chunk = in_direct_map(address) ? kd_chunk_of(address) : NULL;

	return chunk && chunk->heap != kd_heap_key(chunk->heap);
}

/* Set the tag of an object in a slab, or of each page of a block. */
void kd_tag_set(ulong start, ulong size, u8 tag)
{
	struct chunk *chunk = kd_chunk_of(start);

	/* The next object may start in the grain where this one ends. */
	for (ulong at = start; chunk && (at == start || at + KD_TAG_GRAIN <= start + size);
	     at += PAGE_SIZE)
		if (READ_ONCE(*tag_in(chunk, at)) != tag)
			kd_set(*tag_in(chunk, at), tag);
}

u32 kd_tag_get(ulong start)
{
	struct chunk *chunk = kd_chunk_of(start);

	return chunk ? READ_ONCE(*tag_in(chunk, start)) : 0;
}
