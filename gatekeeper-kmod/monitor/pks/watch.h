/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Hazard pointers for page tables, so that the monitor can read and key a table while its owner
 * runs. A table is watched in a slot, and freeing the table empties the slot. While a slot is
 * claimed, whoever frees its table waits. A page reference would not do: older kernels take a PMD
 * table with a second reference for one that hugetlb shares.
 */
#pragma once

#include "pks/paging.h"

#define KD_WATCH_SLOTS 64
/*
 * A walk has a slot for each level, and slot 0 for deposited tables. The rest are for unkeyed
 * tables.
 */
#define KD_WALK_SLOTS (KD_ROOT + 1)
#define KD_UNKEYED_SLOTS (~0UL << KD_WALK_SLOTS)

/* What a slot holds. A root may take two pages. */
struct kd_watch {
	u64 *table;
	enum kd_mark mark;
	u32 pages;
};

/* A bit for each slot that is in use. */
extern u64 kd_watch_slots;

void kd_watch_set(u32 slot, struct kd_watch watch);
void kd_watch_clear(u32 slot);
bool kd_watch_is_set(u32 slot);
struct kd_watch kd_watch_peek(u32 slot);
struct kd_watch kd_watch_claim(u32 slot);
void kd_watch_release(u32 slot, struct kd_watch watch);
void kd_watch_end(ulong address);
u32 kd_unkeyed_table_slot(const u64 *table);
bool kd_unkeyed_table_link(const u64 *table, u32 level);

/*
 * Call for every block that is freed, before its entry in the direct map is read. Dropping the
 * block's last reference orders its unlinking before this load, and kd_watch_set() has the other
 * barrier.
 */
static inline void kd_watch_freed(const union page *page)
{
	if (READ_ONCE(kd_watch_slots))
		kd_watch_end(page_address(page));
}
