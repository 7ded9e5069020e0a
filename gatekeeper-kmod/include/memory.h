/* SPDX-License-Identifier: GPL-2.0 */
/* The parts of the kernel's memory management that the private heaps use. */
#pragma once

#include "kernel.h"

#define PAGE_SHIFT 12
#define LEVEL_BITS 9
#define LEVEL_ENTRIES (1 << LEVEL_BITS)
#define CR4_LA57 (1UL << 12)
#define GFP_KERNEL (GFP__IO | GFP__FS | GFP__DIRECT_RECLAIM | GFP__KSWAPD_RECLAIM)
/* A private heap cannot serve requests for a particular zone, or for movable memory. */
#define GFP_PLACED (GFP__DMA | GFP__DMA32 | GFP__MOVABLE)
/* For small allocations whose failure a stock kernel would not suffer. Any context but NMI. */
#define KD_GFP_LAST_RESORT (GFP__HIGH | GFP__MEMALLOC | GFP__NOWARN)
#define NO_NODE (-1)

union page {
	BYTES(SIZE__page);
	MEMBER(page, flags, ulong);
	MEMBER(page, lru, struct list_head);
	MEMBER(page, compound_head, ulong);
	MEMBER(page, mapping, ulong);
	MEMBER(page, _mapcount, int);
	MEMBER(page, _refcount, int);
#if OPTIONAL_SIZE__page__memcg_data
	MEMBER(page, memcg_data, ulong);
#elif OPTIONAL_SIZE__page__mem_cgroup
	MEMBER(page, mem_cgroup, ulong);
#endif
	MEMBER(slab, slab_cache, union kmem_cache *);
};

union kmem_cache {
	MEMBER(kmem_cache, flags, u32);
	MEMBER(kmem_cache, size, u32);
	MEMBER(kmem_cache, object_size, u32);
	/* The upper half of `oo` and of `min` is a slab's order. */
	MEMBER(kmem_cache, oo, u32);
	MEMBER(kmem_cache, min, u32);
	MEMBER(kmem_cache, allocflags, u32);
	MEMBER(kmem_cache, refcount, int);
	MEMBER(kmem_cache, name, const char *);
	MEMBER(kmem_cache, list, struct list_head);
};

extern ulong vmalloc_base, phys_base, max_pfn;
extern u32 nr_node_ids, nr_online_nodes;
extern union page *vmemmap_base;
/* A static key, which begins with its count. */
extern const int init_on_free;

static inline bool in_direct_map(ulong address)
{
	return address >= page_offset_base && address < vmalloc_base;
}

static inline bool in_vmalloc_space(ulong address)
{
	return address >= vmalloc_base && address < (ulong)vmemmap_base;
}

static inline union page *page_at(ulong address)
{
	return vmemmap_base + (address - page_offset_base) / PAGE_SIZE;
}

static inline ulong page_address(const union page *page)
{
	return page_offset_base + (page - vmemmap_base) * PAGE_SIZE;
}

/* Lists of unused single pages, through lru.next. */
static inline union page *kd_next_page(const union page *page)
{
	return (void *)page->lru.next;
}

static inline void kd_push_pages(union page **list, union page *first, u32 count)
{
	kd_for_each(page, first, first + count) {
		page->lru.next = (void *)*list;
		*list = page;
	}
}

static inline union page *kd_pop_page(union page **list)
{
	union page *page = *list;

	*list = kd_next_page(page);
	page->lru.next = NULL;
	return page;
}

/* The head of a compound page, given one of its pages and that page's compound_head. */
static inline const union page *head_from(const union page *page, ulong head)
{
	if (!(head & 1))
		return page;
	/* Some kernels keep a mask in compound_head. No struct page has its upper 32 bits set. */
	return (void *)(head >> 32 == ~0u ? (ulong)page & head : head - 1);
}

static inline const union page *head_page(const union page *page)
{
	return head_from(page, READ_ONCE(page->compound_head));
}

static inline ulong kd_slab_bytes(const union page *slab)
{
	ulong pages = 1;

	/* slab + pages may not exist, unless it is in the same aligned block as the slab. */
	while (!((slab - vmemmap_base) & pages) && head_page(slab + pages) == slab)
		pages *= 2;
	return pages * PAGE_SIZE;
}

/* The alias of a direct-map address in the kernel image's mapping. It may not be mapped. */
static inline ulong image_address(ulong direct)
{
	return direct - page_offset_base - phys_base + START_KERNEL_MAP;
}

static inline u32 get_order(ulong size)
{
	return size <= PAGE_SIZE ? 0 : 64 - PAGE_SHIFT - __builtin_clzl(size - 1);
}

static inline bool kd_can_sleep(void)
{
	ulong flags = irq_save();

	irq_restore(flags);
	return flags & X86_EFLAGS_IF && !(preempt_count() & ~PREEMPT_NEED_RESCHED);
}

/* Does a cache of this name hold objects of many types? */
static inline bool kd_is_kmalloc(const char *name)
{
	return name && !strncmp(name, "kmalloc-", sizeof("kmalloc-") - 1);
}

void flush_tlb_all(void);
/* Only newer kernels have the last argument. */
union page *__alloc_pages(u32 gfp, u32 order, int node, void *nodes, u32 how);
void __free_pages(union page *page, u32 order);
void *kmem_cache_alloc(union kmem_cache *cache, u32 gfp);
void *kmem_cache_alloc_node(union kmem_cache *cache, u32 gfp, int node);
void *kmalloc_large_node(ulong size, u32 gfp, int node);
ulong ksize(const void *object);
void kfree(const void *object);
void *vzalloc(ulong size);
void vfree(const void *memory);

#if HAS__get_online_mems
void get_online_mems(void);
void put_online_mems(void);
#else
#define get_online_mems()
#define put_online_mems()
#endif

/* The shift that gives an address's index in the top-level page table. */
static inline u32 top_level_shift(void)
{
	ulong cr4;

	asm volatile("mov %%cr4, %0" : "=r"(cr4));
	return PAGE_SHIFT + LEVEL_BITS * (cr4 & CR4_LA57 ? 4 : 3);
}
