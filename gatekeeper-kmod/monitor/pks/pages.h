/* SPDX-License-Identifier: GPL-2.0 */
/* Read the keys of pages, and change them. */
#pragma once

#include "pks/paging.h"

/* pages.c */
extern ulong kd_key_failures;
void kd_pages_init(void);
void kd_pages_lock(void);
void kd_pages_unlock(void);
void kd_pages_follow_code(ulong start, ulong end);
void kd_pages_release(ulong start);
void kd_pages_key_data(ulong start, ulong end, u32 key);
int kd_pages_key_kernel(void);
void kd_pages_key_monitor(void);
int kd_pages_unkey(void);
ulong kd_pages_unkeyed_code(void);
bool kd_pages_next_code(ulong *start, ulong *stop);
void kd_pages_force(u8 *to, const u8 *bytes, u32 size);
u64 kd_entry_at(ulong address);
u32 kd_key_at(ulong address);
ulong kd_direct_address(ulong address);
u32 kd_keys_between(ulong first, ulong end);

/* retag.c */
bool kd_may_retag(u32 gfp);
bool kd_retag(ulong start, ulong size, u32 key);
bool kd_retag_lazily(ulong address, u32 from, u32 to);
bool kd_retag_range(ulong start, ulong size, u32 key);
void kd_retag_alias(ulong start, ulong size);
bool kd_retag_split(ulong address);
void kd_retag_nothing(void);
bool kd_retag_as_tables(ulong start, u32 count, enum kd_mark mark);
bool kd_retag_evicted(ulong start, ulong end, u32 key);
void *kd_core_memory(ulong size);
void kd_core_memory_free(void *memory, ulong size);

/* rekey.c */
bool kd_rekey(ulong address, u32 key);
