/* SPDX-License-Identifier: GPL-2.0 */
/* Every page table has a key: it comes from a pool, or is given the key a moment later. */
#pragma once

#include "pks/paging.h"

/* pool.c */
extern bool kd_pgtable_pool_on;
int kd_pgtable_pool_start(void);
void kd_pgtable_pool_stop(void);
void kd_pgtable_pool_dissolve(void);
union page *kd_pgtable_pool_take(u32 node, u32 order, enum kd_mark mark, bool may_use_reserve);
bool kd_pgtable_pool_give(union page *page, u32 order);
bool kd_pgtable_pool_grow(u32 node, u32 order);
void kd_pgtable_pool_refill(void);
long kd_pgtable_pool_work(void);
ulong kd_pgtable_pool_spare(void);
ulong kd_pgtable_pool_shrink(ulong most);
ulong kd_pgtable_pool_bytes(void);

/* keys.c */
bool kd_pgtable_has_key(const u64 *table);
bool kd_pgtable_key_watched(u32 slot, bool is_last_use);

/* unkeyed.c */
void kd_unkeyed_table_add(u64 *table, u32 order, enum kd_mark mark);
void kd_unkeyed_tables_request_walk(void);
bool kd_unkeyed_tables_are_lost(void);
long kd_unkeyed_tables_key(void);
long kd_unkeyed_tables_walk(void);
void kd_unkeyed_tables_forget(void);

/* walk.c */
void kd_pgtables_init(void);
int kd_pgtables_start(void);
void kd_pgtables_stop(void);
int kd_pgtables_adopt(void);
int kd_pgtables_check(struct kd_tables *tables);
