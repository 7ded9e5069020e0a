// SPDX-License-Identifier: GPL-2.0
/* What lies at an address in a private heap? These run inside the fault handler. */
#include "unwind/walk.h"
#include "heap/heap.h"
#include "heap/pools.h"
#include "heap/strict/private.h"

/* How far back the start of a vmalloc area is looked for. */
#define LARGEST_AREA (16UL << 20)

/* The cache of the object at an address in a pool, and the offset in the object. */
static const union kmem_cache *cache_at(ulong address, ulong *offset)
{
	const union kmem_cache *cache;
	const union page *slab;

	if (!in_direct_map(address) || kd_owner_at(address) < KD_KEY_FIRST_COMPARTMENT)
		return NULL;
	slab = head_page(page_at(address));
	cache = READ_ONCE(slab->slab_cache);
	if (!kd_cache_is_private(cache))
		return NULL;
	*offset = (address - page_address(slab)) % cache->size;
	return cache;
}

/* Describe a heap address for an event. `text` takes KD_TEXT_SIZE bytes. */
bool kd_name_object(char *text, ulong address)
{
	ulong offset;
	const union kmem_cache *cache = cache_at(address, &offset);

	if (cache)
		snprintf(text, KD_TEXT_SIZE, "heap:%s+0x%lx", cache->name, offset);
	else if (kd_is_guard_page(address))
		snprintf(text, KD_TEXT_SIZE, "heap:guard page+0x%lx", address % PAGE_SIZE);
	else
		return false;
	return true;
}

/* Is the address in an embedded struct inode? One is recognised by i_data.host pointing to it. */
bool kd_is_in_inode(ulong address)
{
	ulong offset, inode = address & -sizeof(ulong);
	const union kmem_cache *cache = cache_at(address, &offset);

	for (; cache && inode >= address - offset && address - inode < SIZE__inode; inode -= 8)
		if (inode + SIZE__inode <= address - offset + cache->object_size &&
		    *(ulong *)(inode + OFFSET__inode__i_data__host) == inode &&
		    *(ulong *)(inode + OFFSET__inode__i_sb))
			return true;
	return false;
}

/* What the allocator returned for the memory at an address; or 0. */
static ulong start_of(ulong address, u32 key)
{
	ulong offset, start = address & PAGE_MASK;

	if (cache_at(address, &offset))
		return address - offset;
	if (in_direct_map(address))
		return page_address(head_page(page_at(address)));
	/* An area lies between unmapped pages. */
	while (in_vmalloc_space(start) && address - start < LARGEST_AREA) {
		if (kd_owner_at(start - PAGE_SIZE) != key)
			return start;
		start -= PAGE_SIZE;
	}
	return 0;
}

/* The start of the slab object, or else of the page. `room` gets its bytes left on this page. */
static ulong tagged_start(ulong address, ulong *room)
{
	ulong offset;
	const union kmem_cache *cache = cache_at(address, &offset);

	*room = PAGE_SIZE - address % PAGE_SIZE;
	if (cache && cache->size - offset < *room)
		*room = cache->size - offset;
	return cache ? address - offset : address & PAGE_MASK;
}

/*
 * The tag of the function that allocated a strict compartment's object, or 0. `is_shared` says that
 * the object, or its cache, has been given to the core since.
 */
u32 kd_tag_at(ulong address, ulong *room, bool *is_shared)
{
	ulong start = tagged_start(address, room), offset;
	const union kmem_cache *cache = cache_at(address, &offset);
	u32 own = in_direct_map(address) && !(cache && cache->size < KD_TAG_GRAIN)
			  ? kd_tag_get(start)
			  : 0;
	u32 cache_tag = kd_cache_tag(cache, is_shared);

	*is_shared |= own & KD_TAG_HANDED;
	return own & ~KD_TAG_HANDED ?: cache_tag;
}

/* The core may use this private object from now until it is freed. Nothing is copied. */
void kd_hand_over(ulong address)
{
	ulong room, start = tagged_start(address, &room);
	u32 tag = in_direct_map(address) ? kd_tag_get(start) : 0;
	const union page *head;

	if (!tag || tag & KD_TAG_HANDED)
		return;
	kd_tag_set(start, 1, tag | KD_TAG_HANDED);
	if (cache_at(address, &room))
		return;
	/* The other pages of a large object have tags of their own. */
	head = head_page(page_at(address));
	for (const union page *page = head;
	     page < head + (1 << KD_POOL_ORDER) && head_page(page) == head; page++)
		kd_tag_set(page_address(page), 1, tag | KD_TAG_HANDED);
}

/* The core may use the object at this address. Unless it is in a slab, hand over its page. */
bool kd_hand_over_page(ulong address, u32 key)
{
	ulong offset;

	return in_direct_map(address) && !cache_at(address, &offset) &&
	       kd_pool_hand_over(address, key);
}

static bool is_held(const struct pt_regs *regs, ulong pointer)
{
	ulong word;

	/* The callee-saved registers come first in pt_regs. */
	kd_for_each(kept, &regs->r15, &regs->bx + 1)
		if (*kept == pointer)
			return true;
	for (ulong at = regs->sp; at - regs->sp < KD_THREAD_SIZE; at += sizeof(word)) {
		if (copy_from_kernel_nofault(&word, (void *)at, sizeof(word)))
			break;
		if (word == pointer)
			return true;
	}
	return false;
}

/*
 * Has the owner handed this object down as a buffer to be filled, as overlay does to the file
 * system below? The owner is then waiting for the call to return, and holds a pointer to the
 * object.
 */
bool kd_is_passed_down(struct pt_regs *regs, ulong address, u32 key)
{
	ulong start;

	if (!kd_is_called_from(regs, key))
		return false;
	/* A private stack counts if its activation is on this task's stack. */
	if (kd_stack_at(address))
		return (ulong)kd_stack_at(address)->activation - (ulong)&start < KD_THREAD_SIZE;
	start = start_of(address, key);
	return start && is_held(regs, start);
}
