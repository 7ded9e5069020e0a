// SPDX-License-Identifier: GPL-2.0
/* Find the chunk around an address of the direct map, and its tags. Any context, with no lock. */
#include "chunk.h"

struct chunk *kd_chunk_of(ulong address)
{
	for (u32 order = GUARD_ORDERS; order <= LARGEST_CHUNK_ORDER; order++) {
		struct chunk *chunk = (void *)(address & PAGE_MASK << order);

		if (kd_key_at((ulong)chunk) == KD_KEY_MONITOR &&
		    chunk->mark == (MARK ^ (ulong)chunk) && chunk->order == order)
			return chunk;
	}
	return NULL;
}

bool kd_is_guard_page(ulong address)
{
	return in_direct_map(address) && kd_key_at(address) == KD_KEY_MONITOR &&
	       kd_chunk_of(address);
}

/* Is this on a page of a closed heap? The address may be any. */
bool kd_is_closed_heap(ulong address)
{
	const struct chunk *chunk = in_direct_map(address) ? kd_chunk_of(address) : NULL;

	return chunk && chunk->heap != kd_heap_key(chunk->heap);
}

/* Of an object in a slab, or of each page of a block. */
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
