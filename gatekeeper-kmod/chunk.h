/* SPDX-License-Identifier: GPL-2.0 */
/* The record in the first page of a pool's chunk. */
#pragma once

#include "monitor.h"

/* A block is at most a quarter of its chunk, since the outer quarters have the guard pages. */
#define GUARD_ORDERS 2
#define LARGEST_CHUNK_ORDER (KD_POOL_ORDER + GUARD_ORDERS)
#define MARK 0x6b6e756863UL

struct chunk {
	/* MARK ^ its address */
	ulong mark;
	struct list_head list;
	/* A bit for each page. One that has been handed over has the key after the chunk's. */
	u64 free, handed;
	/* Those of a caller that can wait for a key to be changed back. No others are handed over.
	 */
	u64 patient;
	u32 order, heap;
	/* At the strict level: who allocated what starts at each grain, from the second page on. */
	u8 tags[];
};

_Static_assert(sizeof(struct chunk) + ((1 << LARGEST_CHUNK_ORDER) - 2) * PAGE_SIZE / KD_TAG_GRAIN <=
		       PAGE_SIZE,
	       "the tags do not fit");

static inline u8 *tag_in(struct chunk *chunk, ulong start)
{
	return &chunk->tags[(start - (ulong)chunk - PAGE_SIZE) / KD_TAG_GRAIN];
}

struct chunk *kd_chunk_of(ulong address);
