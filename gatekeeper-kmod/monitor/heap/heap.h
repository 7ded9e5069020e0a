/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The private heaps. Their objects are the kernel's own slab objects and pages, so they work
 * wherever the kernel takes those; only the pages come from a pool that has a compartment's key.
 */
#pragma once

#include "memory.h"
#include "tables/domain.h"

/* The size of the largest object in a private kmalloc cache. */
#define KD_LARGEST_OBJECT 8192

/*
 * Each key has two heaps. The first has the key's number. The second is closed: it holds only
 * objects that are proved never to leave their compartment, and its pages are never opened.
 */
#define KD_HEAPS (2 * KD_OWNERS)

static inline u32 kd_closed_heap(u32 key)
{
	return key + KD_OWNERS;
}

static inline u32 kd_heap_key(u32 heap)
{
	return heap < KD_OWNERS ? heap : heap - KD_OWNERS;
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
extern bool kd_private_keys[KD_OWNERS];
/* Any context. NULL if the heaps are off; otherwise they stay on until kd_heap_leave(). */
long *kd_heap_enter(void);
void kd_heap_leave(long *users);
/* If interrupts are off, a true result holds until they are on again. */
bool kd_heap_is_on(void);
void kd_heap_count(const struct kd_sgt_exit *exit, ulong bytes, bool keyed);

/* allocate.c */
bool kd_wants_closed_heap(const struct kd_sgt_exit *exit);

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
bool kd_cache_is_of(const union kmem_cache *cache, struct kd_domain domain);
void kd_cache_note(const union kmem_cache *cache, const struct kd_sgt_compartment *user, u32 key,
		   u8 tag);
u32 kd_cache_tag(const union kmem_cache *cache, bool *is_shared);

/* objects.c */
bool kd_name_object(char *text, ulong address);
u32 kd_tag_at(ulong address, ulong *room, bool *is_shared);
void kd_hand_over(ulong address);
bool kd_hand_over_page(ulong address, u32 key);
bool kd_is_in_inode(ulong address);
bool kd_is_passed_down(struct pt_regs *regs, ulong address, u32 key);
