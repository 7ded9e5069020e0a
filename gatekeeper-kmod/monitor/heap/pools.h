/* SPDX-License-Identifier: GPL-2.0 */
/* Pools of pages that have a heap's key already. */
#pragma once

#include "memory.h"

/* The order of the largest block in a pool. */
#define KD_POOL_ORDER 4

/* pools.c */
int kd_pools_init(void);
void kd_pools_exit(void);
int kd_pools_start(void);
void kd_pools_dissolve(void);
long kd_pools_work(void);
void kd_pool_prime(u32 heap, u32 node, u32 gfp);
ulong kd_pool_bytes(u32 key);
ulong kd_pools_spare(void);
ulong kd_pools_shrink(ulong most);

/* pools_cpu.c */
union page *kd_pool_take(u32 heap, u32 node, u32 order);
union page *kd_pool_get(u32 heap, u32 node, u32 order, u32 gfp);
void kd_pool_give(union page *page, u32 order);

/* chunk.c */
bool kd_pool_hand_over(ulong address, u32 key);
bool kd_is_guard_page(ulong address);
bool kd_is_closed_heap(ulong address);
/* Private objects start at least this far apart, so that each can have a tag. */
#define KD_TAG_GRAIN 64
/* In a tag: the compartment has handed the object to the core. */
#define KD_TAG_HANDED 0x80
void kd_tag_set(ulong start, ulong size, u8 tag);
u32 kd_tag_get(ulong start);

/* frames.c */
struct kd_offer;
int kd_offers_init(void);
void kd_offers_exit(void);
bool kd_frames_are_sound(const union page *page, u32 order);
void kd_frames_clean(union page *page, u32 order);
union page *kd_frames_prepare(union page *page, u32 order, u32 gfp);
union page *kd_frames_issue(union page *page, u32 order, u32 gfp);
void kd_frames_release(union page *page);
ulong kd_release_keyed(union page *pages);
struct kd_offer *kd_offer(union page *page, u32 order);
void kd_offer_end(struct kd_offer *offer);
