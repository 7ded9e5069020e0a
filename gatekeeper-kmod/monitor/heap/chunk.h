/* SPDX-License-Identifier: GPL-2.0 */
/* The header in the first page of a pool's chunk, and what the pools' files share. */
#pragma once

#include "pks/rights.h"
#include "heap/pools.h"

/* A block is at most a quarter of its chunk, since the outer quarters have the guard pages. */
#define GUARD_ORDERS 2
#define LARGEST_CHUNK_ORDER (KD_POOL_ORDER + GUARD_ORDERS)
#define MARK 0x6b6e756863UL

struct chunk {
	/* MARK ^ the chunk's address */
	ulong mark;
	struct list_head list;
	/*
	 * A bit for each page. Guard pages have the monitor's key. Pages in `gone` have been given
	 * back to the kernel, and are no part of the chunk any more.
	 */
	u64 free, guards, gone;
	/* Pages that may be handed over: their allocator can wait for a key to change back. */
	u64 may_hand_over;
	u16 order, heap, node;
	/* With a private key: orders a hand-over against the freeing of its page. */
	bool locked;
	/* Strict level: the tag of the object starting in each grain, from the second page on. */
	u8 tags[];
};

_Static_assert(sizeof(struct chunk) + ((1 << LARGEST_CHUNK_ORDER) - 2) * PAGE_SIZE / KD_TAG_GRAIN <=
		       PAGE_SIZE,
	       "the tags do not fit");

static inline u8 *tag_in(struct chunk *chunk, ulong start)
{
	return &chunk->tags[(start - (ulong)chunk - PAGE_SIZE) / KD_TAG_GRAIN];
}

static inline u64 bits(u32 first, u32 count)
{
	return ~0UL >> (64 - count) << first;
}

static inline u64 bits_of(const struct chunk *chunk, const union page *page, u32 order)
{
	return bits(page - page_at((ulong)chunk), 1 << order);
}

static inline u64 used_in(const struct chunk *chunk)
{
	return bits(0, 1 << chunk->order) & ~(chunk->free | chunk->guards | chunk->gone);
}

/* Interrupts off, and the monitor's rights from any others. Not in an NMI. Undo with kd_leave(). */
static inline struct kd_held enter_pools(void)
{
	ulong flags = irq_save();

	return (struct kd_held){ flags, kd_seize_monitor() };
}

/* chunk.c */
struct chunk *kd_chunk_of(ulong address);
struct chunk *kd_chunk_make(union page *first, u32 order, u32 heap, u32 node);
u32 kd_chunk_shed(struct chunk *chunk, union page **released);
void kd_chunk_break_up(struct chunk *chunk);
void kd_chunk_allow_hand_over(union page *page, u32 order, bool is_allowed);
bool kd_chunk_end_use(struct chunk *chunk, union page *page, u32 order);

/* pools.c. The first three need enter_pools(). */
u32 kd_pool_remove(u32 heap, u32 node, u32 order, union page **blocks, u32 most);
void kd_pool_insert(union page *const *blocks, const u8 *orders, u32 count);
void kd_pool_note_miss(u32 heap, u32 node, u32 order);
bool kd_pool_grow(u32 heap, u32 node, u32 order, u32 gfp);

/* pools_cpu.c */
int kd_free_lists_init(void);
bool kd_free_lists_key(void);
void kd_free_lists_exit(void);
ulong kd_free_lists_pages(void);
void kd_free_lists_drain(void);
void kd_free_lists_dissolve(void);
ulong kd_returned_pages(void);
ulong kd_returned_settle(ulong most);
