// SPDX-License-Identifier: GPL-2.0
/*
 * Take back every page table and every page with a compartment's key, whoever frees it. All of
 * this runs in any context.
 */
#include "pks/watch.h"
#include "heap/memcg.h"
#include "heap/pools.h"
#include "heap/strict/private.h"
#include "pgtable/pgtable.h"

#define FOLIO_ORDER_MASK 0xff

/* In some kernels these take fewer arguments, and ignore the rest. */
void free_unref_page(union page *page, u32 order, int flags);
void __free_pages_ok(union page *page, u32 order, int flags);

/* Every page that the kernel frees passes through one of the hooks below, and so through here. */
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
	return is_keyed(page) || kd_unkeyed_key(page_address(page));
}

static __attribute__((noinline)) bool give_to_pool(union page *page, u32 order)
{
	bool has_key;
	ulong flags;

	uncharge(page, order);
	if (kd_pgtable_pool_give(page, order))
		return true;
	flags = irq_save();
	has_key = kd_unkeyed_key(page_address(page))
			  ? kd_unkeyed_forget(page, order)
			  : kd_owner_at(page_address(page)) >= KD_KEY_FIRST_COMPARTMENT;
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
/* With flags, the block can be a run of single pages, of which only some have a key. */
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
