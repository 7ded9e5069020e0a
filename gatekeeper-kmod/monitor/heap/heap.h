/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The private heaps. Their objects are the kernel's own slab objects and pages, so they work
 * wherever the kernel takes those; only the pages come from a pool that has a compartment's key.
 */
#pragma once

#include "memory.h"
#include "tables/sgt.h"

/* Of the largest block in a pool, and the largest object in a private kmalloc cache. */
#define KD_POOL_ORDER 4
#define KD_LARGEST_OBJECT 8192

/*
 * Each key has two heaps. The first has the key's number. The second is closed: it holds only
 * objects that are proved never to leave their compartment, and its pages are never opened.
 */
#define KD_HEAPS (2 * KD_HOLDERS)

static inline u32 kd_closed_heap(u32 key)
{
	return key + KD_HOLDERS;
}

static inline u32 kd_heap_key(u32 heap)
{
	return heap < KD_HOLDERS ? heap : heap - KD_HOLDERS;
}

/* heap.c. These need kd_lock. */
int kd_heap_init(void);
int kd_heap_start(void);
void kd_heap_review(void);
void kd_heap_follow(void);
void kd_heap_forget(const struct kd_sgt_module *row);
void kd_heap_stop(void);
void kd_heap_dissolve(void);
void kd_heap_exit(void);
bool kd_get_allocator(struct kd_allocator *allocator);
/* For each key, whether its compartment is to have a private heap. */
extern bool kd_private_keys[KD_HOLDERS];
/* Any context. NULL if the heaps are off; otherwise they stay on until kd_heap_leave(). */
long *kd_heap_enter(void);
void kd_heap_leave(long *users);
/* With interrupts off, a true answer holds until they are on again. */
bool kd_heap_is_on(void);
void kd_heap_count(const struct kd_sgt_exit *exit, ulong bytes, bool keyed);

/* allocate.c */
bool kd_wants_closed_heap(const struct kd_sgt_exit *exit);

/* main/threads.c */
void kd_threads_init(void);
int kd_threads_start(void);
void kd_threads_stop(void);
void kd_threads_quiet(void);
void kd_keeper_wake(void);
void kd_mender_wake(void);

/* For the work of those threads. It is not running while it is zero. */
struct kd_timer {
	ulong due;
};

void kd_timer_start(struct kd_timer *timer, u32 milliseconds);
bool kd_timer_ends(struct kd_timer *timer);
long kd_timer_left(const struct kd_timer *timer);

/* main/shrinker.c */
int kd_shrinker_start(void);
void kd_shrinker_stop(void);

/* kernel/nodes.c */
u32 kd_page_node(const union page *page);
u32 kd_cpu_node(void);
bool kd_node_has_memory(u32 node);
int kd_node_for(int asked, u32 gfp);

/* pools.c */
int kd_pools_init(void);
void kd_pools_exit(void);
int kd_pools_start(void);
void kd_pools_dissolve(void);
long kd_pools_tend(void);
void kd_pool_prime(u32 heap, u32 node, u32 gfp);
ulong kd_pool_bytes(u32 key);
ulong kd_pools_spare(void);
ulong kd_pools_shrink(ulong most);

/* pools_cpu.c */
union page *kd_pool_take(u32 heap, u32 node, u32 order);
union page *kd_pool_get(u32 heap, u32 node, u32 order, u32 gfp);
void kd_pool_give(union page *page, u32 order);

/* pks/rekey.c */
bool kd_rekey(ulong address, u32 key);
ulong kd_release_keyed(union page *pages);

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
struct kd_offer *kd_offer(union page *page, u32 order);
void kd_offer_end(struct kd_offer *offer);

/* caches.c */
void kd_caches_create(const struct kd_sgt_compartment *compartment, u32 heap);
union kmem_cache *kd_cache_for(u32 heap, ulong size, u32 gfp);
union kmem_cache *kd_cache_unmerged(const struct kd_sgt_exit *exit, ulong *arguments);
void kd_cache_adopt(union kmem_cache *cache, const struct kd_sgt_module *row);
void kd_caches_adopt(const struct kd_sgt_module *row);
void kd_cache_forget(const union kmem_cache *cache);
void kd_caches_forget(const struct kd_sgt_module *row);
void kd_caches_dissolve(void);
bool kd_cache_is_private(const union kmem_cache *cache);
bool kd_cache_is_of(const union kmem_cache *cache, u32 rights);
void kd_cache_note(const union kmem_cache *cache, const struct kd_sgt_compartment *user, u32 key,
		   u8 tag);
u32 kd_cache_tag(const union kmem_cache *cache, bool *is_shared);

/* objects.c */
bool kd_name_object(char *text, ulong address);
u32 kd_tag_at(ulong address, ulong *room, bool *is_shared);
void kd_hand_over(ulong address);
bool kd_hand_over_page(ulong address, u32 key);
bool kd_is_in_inode(ulong address);
bool kd_is_lent(struct pt_regs *regs, ulong address, u32 key);

/* pks/retag.c */
bool kd_may_retag(u32 gfp);
bool kd_retag(ulong start, ulong size, u32 key);
bool kd_retag_lazily(ulong address, u32 from, u32 to);
bool kd_retag_range(ulong start, ulong size, u32 key);
bool kd_retag_pages(union page **pages, u32 count);
void kd_retag_alias(ulong start, ulong size);
bool kd_retag_split(ulong address);
void kd_retag_nothing(void);
