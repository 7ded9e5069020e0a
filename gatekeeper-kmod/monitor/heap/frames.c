// SPDX-License-Identifier: GPL-2.0
/*
 * Stand in for the page allocator: hand a pool's pages to the slab allocator, and take back every
 * page table and every page with a compartment's key, whoever frees it. All of this runs in any
 * context.
 */
#include "monitor.h"
#include "pks/watch.h"

#define STATE_FLAGS ((1UL << ENUM__pageflags____NR_PAGEFLAGS) - 1)
#define FOLIO_ORDER_MASK 0xff

/* The bit of a page's owner that says it has been charged as kernel memory. */
#if OPTIONAL_SIZE__page__memcg_data
#define OWNER memcg_data
#define CHARGED 2
#elif OPTIONAL_SIZE__page__mem_cgroup
#define OWNER mem_cgroup
#define CHARGED ~0UL
#endif

void prep_compound_page(union page *page, u32 order);
int __memcg_kmem_charge_page(union page *page, u32 gfp, int order);
void __memcg_kmem_uncharge_page(union page *page, int order);
/* Here and below, a kernel's function may take fewer arguments than it is given. */
void free_unref_page(union page *page, u32 order, int flags);
void __free_pages_ok(union page *page, u32 order, int flags);

/* A task's offer is in one of this many rows, from the one that it hashes to. */
#define WINDOW 4
#define LEAST_OFFER_BITS 8
#define OFFERS_FOR_A_CPU 32

struct kd_offer {
	const union task_struct *task;
	u32 context, order;
	union page *page;
} __attribute__((aligned(32)));

/* In the general heap, so that an offer costs no change of rights. */
static struct kd_offer *offers;
static u32 offer_bits;

/* The kernel does not use a page again that has had a memory error; nor do we. */
bool kd_frames_are_sound(const union page *page __unused, u32 order __unused)
{
#if OPTIONAL__pageflags__PG_hwpoison >= 0
	kd_for_each(each, page, page + (1 << order))
		if (READ_ONCE(each->flags) >> OPTIONAL__pageflags__PG_hwpoison & 1)
			return false;
#endif
	return true;
}

/* On a real-time kernel this takes a lock that may sleep. */
static void uncharge(union page *page __unused, u32 order __unused)
{
#if HAS____memcg_kmem_uncharge_page
	if (page->OWNER & CHARGED)
		__memcg_kmem_uncharge_page(page, order);
#endif
}

static bool charge(union page *page __unused, u32 order __unused, u32 gfp __unused)
{
#if HAS____memcg_kmem_charge_page
	return !(gfp & GFP__ACCOUNT) || !__memcg_kmem_charge_page(page, gfp, order);
#else
	return true;
#endif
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

/* The same for one that is clear, and has its reference. Anyone may have taken another. */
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
 * The next pages that the slab allocator asks for in this context are to be these. It is not told,
 * so nothing goes wrong if a livepatch has replaced it: the offer is just not taken.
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

/* Only the slab allocator's calls come to these. They may sleep. */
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

/* Every page that is freed goes through one of the following. */
static bool is_keyed(const union page *page)
{
	ulong next;
	u64 entry;

	kd_watch_freed(page);
	entry = kd_walk(page_address(page), &next);
	return entry & KD_OUR_BITS &&
	       (kd_owners_key_of(entry) >= KD_KEY_FIRST_COMPARTMENT || kd_mark_of(entry));
}

static bool is_ours(const union page *page)
{
	return is_keyed(page) || (KD_STRICT && kd_unkeyed_key(page_address(page)));
}

static __attribute__((noinline)) bool give_to_pool(union page *page, u32 order)
{
	bool has_key;
	ulong flags;

	uncharge(page, order);
	if (kd_table_pool_give(page, order))
		return true;
	flags = irq_save();
	has_key = KD_STRICT && kd_unkeyed_key(page_address(page))
			  ? kd_unkeyed_forget(page, order)
			  : kd_holder_at(page_address(page)) >= KD_KEY_FIRST_COMPARTMENT;
	if (has_key)
		kd_pool_give(page, order);
	irq_restore(flags);
	return has_key;
}

static bool take_back(union page *page, u32 order)
{
	return is_ours(page) && give_to_pool(page, order);
}

#if ARGUMENTS__free_unref_page > 2
/* With flags it can be given a run of single pages as one block, and only some may have a key. */
static bool take_back_some(union page *page, u32 order, int flags)
{
	bool any = false;

	if (!flags || !order || page->flags >> ENUM__pageflags__PG_head & 1)
		return false;
	kd_for_each(each, page, page + (1 << order))
		any |= is_ours(each);
	kd_for_each(each, page, page + (any ? 1 << order : 0))
		if (!take_back(each, 0))
			free_unref_page(each, 0, flags);
	return any;
}
#else
#define take_back_some(page, order, flags) false
#endif

void kd_hook_free_unref_page(union page *page, u32 order, int flags)
{
	if (ARGUMENTS__free_unref_page == 1)
		order = 0;
	if (!take_back_some(page, order, flags) && !take_back(page, order))
		free_unref_page(page, order, flags);
}

void kd_hook___free_pages_ok(union page *page, u32 order, int flags)
{
	if (!take_back(page, order))
		__free_pages_ok(page, order, flags);
}

#if HAS__free_unref_page_list
void free_unref_page_list(struct list_head *pages);

void kd_hook_free_unref_page_list(struct list_head *pages)
{
	for (struct list_head *link = pages->next, *next; link != pages; link = next) {
		union page *page = (void *)link - offsetof(union page, lru);

		next = link->next;
		if (!is_ours(page))
			continue;
		list_del(link);
		kd_hook_free_unref_page(page, 0, 0);
	}
	free_unref_page_list(pages);
}
#endif

#if HAS__free_unref_folios
union folio_batch {
	MEMBER(folio_batch, nr, u8);
	struct {
		char before_folios[OFFSET__folio_batch__folios];
		union page *folios[SIZE__folio_batch__folios / sizeof(void *)];
	};
};

void free_unref_folios(union folio_batch *batch);

void kd_hook_free_unref_folios(union folio_batch *batch)
{
	u32 kept = 0;

	for (u32 i = 0; i < batch->nr; i++) {
		union page *page = batch->folios[i];
		bool is_large = page->flags >> ENUM__pageflags__PG_head & 1;

		if (!take_back(page, is_large ? page[1].flags & FOLIO_ORDER_MASK : 0))
			batch->folios[kept++] = page;
	}
	batch->nr = kept;
	free_unref_folios(batch);
}
#endif
