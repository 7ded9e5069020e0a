// SPDX-License-Identifier: GPL-2.0
/*
 * Stand in for the page allocator: make a pool's pages look like its own, and hand them to the slab
 * allocator. Unless a function says otherwise, it runs in any context.
 */
#include "kernel/sleepers.h"
#include "pks/pages.h"
#include "heap/memcg.h"
#include "heap/pools.h"

#define STATE_FLAGS ((1UL << ENUM__pageflags____NR_PAGEFLAGS) - 1)

void prep_compound_page(union page *page, u32 order);
/* A task's row in `offers` is within this many of the one that it hashes to. */
#define WINDOW 4
#define LEAST_OFFER_BITS 8
#define OFFERS_FOR_A_CPU 32

struct kd_offer {
	const union task_struct *task;
	u32 context, order;
	union page *page;
} __attribute__((aligned(32)));

/* The table is in the general heap, so that an offer costs no change of rights. */
static struct kd_offer *offers;
static u32 offer_bits;

/* False if a page of the block has had a memory error. Like the kernel, we never reuse it. */
bool kd_frames_are_sound(const union page *page __unused, u32 order __unused)
{
#if OPTIONAL__pageflags__PG_hwpoison >= 0
	kd_for_each(each, page, page + (1 << order))
		if (READ_ONCE(each->flags) >> OPTIONAL__pageflags__PG_hwpoison & 1)
			return false;
#endif
	return true;
}

/* Make a block that has no reference and no charge left into single, unused pages. */
void kd_frames_clean(union page *page, u32 order)
{
	kd_for_each(each, page, page + (1 << order)) {
		WRITE_ONCE(each->flags, each->flags & ~STATE_FLAGS);
		kd_for_each(word, &each->flags + 1, (ulong *)&each->_mapcount)
			WRITE_ONCE(*word, 0);
		each->_mapcount = -1;
#ifdef OWNER
		each->OWNER = 0;
#endif
	}
}

/* A frozen block has no reference. */
static union page *prepare(union page *page, u32 order, u32 gfp, bool is_frozen)
{
	memset((void *)page_address(page), 0, PAGE_SIZE << order);
	if (order && gfp & GFP__COMP)
		prep_compound_page(page, order);
	if (charge(page, order, gfp)) {
		store_release(page->_refcount, !is_frozen);
		return page;
	}
	store_release(page->_refcount, 1);
	__free_pages(page, order);
	return NULL;
}

/* Make a pool's block what the page allocator would have returned. NULL if the charge fails. */
union page *kd_frames_prepare(union page *page, u32 order, u32 gfp)
{
	return prepare(page, order, gfp, false);
}

/* Like kd_frames_prepare(), for a zeroed block that has a reference. Others may hold one too. */
union page *kd_frames_issue(union page *page, u32 order, u32 gfp)
{
	if (order && gfp & GFP__COMP)
		prep_compound_page(page, order);
	if (charge(page, order, gfp))
		return page;
	__free_pages(page, order);
	return NULL;
}

/* Hand a page with no key to the kernel. If it has a reference, that is the caller's. */
void kd_frames_release(union page *page)
{
	if (!kd_frames_are_sound(page, 0))
		return;
	memset((void *)page_address(page), 0, PAGE_SIZE);
	page->lru.next = NULL;
	if (!READ_ONCE(page->_refcount))
		store_release(page->_refcount, 1);
	__free_pages(page, 0);
}

/*
 * Take the key off a list of single pages, wipe them and give them to the kernel. Returns how many
 * there were. Needs a context that may sleep, which can be reclaim.
 */
ulong kd_release_keyed(union page *pages)
{
	u32 previous = pages ? kd_open_tables() : 0;
	ulong count = 0;

	for (union page *page = pages; page; page = kd_next_page(page))
		kd_rekey(page_address(page), KD_KEY_HEAP);
	kofferdam_close(previous);
	if (pages)
		flush_tlb_all();
	for (; pages; count++)
		kd_frames_release(kd_pop_page(&pages));
	return count;
}

/* Tells an interrupt from the task that it has interrupted. */
static u32 context(void)
{
	return preempt_count() & PREEMPT_NOT_TASK;
}

int kd_offers_init(void)
{
	for (offer_bits = LEAST_OFFER_BITS; 1u << offer_bits < OFFERS_FOR_A_CPU * nr_cpu_ids;)
		offer_bits++;
	offers = vzalloc(((1u << offer_bits) + WINDOW) * sizeof(*offers));
	return offers ? 0 : -ENOMEM;
}

void kd_offers_exit(void)
{
	vfree(offers);
}

static struct kd_offer *own_window(void)
{
	return &offers[hash_address((ulong)current_task(), offer_bits)];
}

/*
 * Offer a block to the slab allocator, as the result of its next page allocation in this context.
 * The allocator is not told, so if a livepatch has replaced it, the offer is just not taken.
 */
struct kd_offer *kd_offer(union page *page, u32 order)
{
	struct kd_offer *window = own_window();

	if (!page)
		return NULL;
	kd_for_each(offer, window, window + WINDOW) {
		const union task_struct *none = NULL;

		if (!__atomic_compare_exchange_n(&offer->task, &none, current_task(), false,
						 __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
			continue;
		offer->context = context();
		offer->order = order;
		store_release(offer->page, page);
		return offer;
	}
	kd_pool_give(page, order);
	return NULL;
}

void kd_offer_end(struct kd_offer *offer)
{
	union page *left = offer ? __atomic_exchange_n(&offer->page, NULL, __ATOMIC_RELAXED) : NULL;

	if (left)
		kd_pool_give(left, offer->order);
	if (offer)
		store_release(offer->task, NULL);
}

static struct kd_offer *own_offer(void)
{
	struct kd_offer *window = own_window();

	kd_for_each(offer, window, window + WINDOW)
		if (READ_ONCE(offer->task) == current_task() && load_acquire(offer->page) &&
		    offer->context == context())
			return offer;
	return NULL;
}

/* When it gets nothing for a larger order, the slab allocator asks again for its smallest. */
static union page *accept(struct kd_offer *offer, u32 gfp, u32 order, bool is_frozen)
{
	if (order != offer->order)
		return NULL;
	return prepare(__atomic_exchange_n(&offer->page, NULL, __ATOMIC_RELAXED), order, gfp,
		       is_frozen);
}

/* Hooks for the slab allocator's calls only. The originals may sleep, and take fewer arguments. */
#define PAGE_SOURCE(name, is_frozen)                                                   \
	union page *name(u32 gfp, u32 order, int node, void *nodes, u32 how);          \
	union page *kd_hook_##name(u32 gfp, u32 order, int node, void *nodes, u32 how) \
	{                                                                              \
		struct kd_offer *offer = own_offer();                                  \
		union page *page;                                                      \
		kd_sleeper_enter();                                                    \
		page = offer ? accept(offer, gfp, order, is_frozen)                    \
			     : name(gfp, order, node, nodes, how);                     \
		kd_sleeper_leave();                                                    \
		return page;                                                           \
	}

PAGE_SOURCE(alloc_pages, false)
PAGE_SOURCE(__alloc_pages, false)
#if HAS____alloc_frozen_pages
PAGE_SOURCE(__alloc_frozen_pages, true)
#endif
#if HAS__alloc_frozen_pages
PAGE_SOURCE(alloc_frozen_pages, true)
#endif
