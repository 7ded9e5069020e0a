// SPDX-License-Identifier: GPL-2.0
/* Go over every page table: to key those that did not come from the pool, and to check. */
#include "monitor.h"

#define USER_ENTRIES (LEVEL_ENTRIES / 2)
#define PMD_LEVEL 2
/* The first round only counts, and those after the third are for what changed meanwhile. */
#define ROUNDS 12
#define SLACK 64

union ptdesc {
	MEMBER(ptdesc, pmd_huge_pte, const union page *);
};

struct survey {
	/* Says whether to look into the table. */
	bool (*visit)(struct survey *survey, u64 *table, enum kd_mark mark);
	/* All CPUs are stopped. */
	bool is_exact;
	ulong tables, unkeyed;
	/* Has room for so many addresses. */
	ulong *list, room, listed;
};

extern const struct list_head pgd_list;
extern const char efi_mm[];

static bool is_wanted __core_writes;

/* Any context, and any mapping of the page. */
bool kd_is_table(ulong address)
{
	return kd_mark_of(kd_entry_at(kd_direct_address(address)));
}

static u64 *small_entry(ulong address)
{
	u32 level;
	u64 *entry = lookup_address(address, &level);

	return level == ENUM__pg_level__PG_LEVEL_4K ? entry : NULL;
}

/* Needs writable tables. No CPU caches these bits. */
void kd_table_mark(const void *table, enum kd_mark mark)
{
	u64 *entry = small_entry((ulong)table);
	u64 was = entry ? READ_ONCE(*entry) : 0;

	/* A revert may be taking it off. */
	while (kd_mark_of(was) &&
	       !__atomic_compare_exchange_n(entry, &was,
					    (was & ~KD_MARK_MASK) | (u64)mark << KD_MARK_SHIFT,
					    false, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
		;
}

static void add_to_list(struct survey *survey, ulong address)
{
	if (survey->listed < survey->room)
		survey->list[survey->listed] = address;
	survey->listed++;
}

static bool make_room(struct survey *survey)
{
	vfree(survey->list);
	survey->room = survey->listed + survey->listed / 4 + SLACK;
	return (survey->list = vzalloc(survey->room * sizeof(ulong)));
}

/* The struct page with this link in a list, or NULL if the link is a poison or was changing. */
static const union page *page_with(const struct list_head *link)
{
	const union page *page = (void *)link - offsetof(union page, lru);

	return page >= vmemmap_base && (ulong)(page - vmemmap_base) < max_pfn &&
			       kd_entry_at((ulong)page)
		       ? page
		       : NULL;
}

/* Each huge page of a program has a table put by, for when it is split. */
static void visit_deposits(struct survey *survey __unused, const u64 *pmd __unused)
{
#if HAS__pgtable_trans_huge_deposit && !OPTIONAL_SIZE__mm_struct__pmd_huge_pte
	const union page *first = ((union ptdesc *)page_at((ulong)pmd))->pmd_huge_pte;
	const union page *page = first ? page_with(&first->lru) : NULL;

	for (u32 left = LEVEL_ENTRIES; page && left; left--) {
		survey->visit(survey, (u64 *)page_address(page), 1);
		if ((page = page_with(page->lru.next)) == first)
			break;
	}
#endif
}

static void descend(struct survey *survey, u64 *table, u32 level, bool is_programs)
{
	if (!survey->visit(survey, table, level) || level == 1)
		return;
	kd_for_each(slot, table, table + LEVEL_ENTRIES) {
		u64 entry = READ_ONCE(*slot);

		if (kd_is_link(entry, level))
			descend(survey, kd_table_of(entry), level - 1, is_programs);
	}
	if (is_programs && level == PMD_LEVEL && survey->is_exact)
		visit_deposits(survey, table);
}

/* What it has in common with `model`, if there is one, is left out. */
static void visit_root(struct survey *survey, u64 *root, const u64 *model, bool is_programs)
{
	if (!survey->visit(survey, root, KD_ROOT))
		return;
	for (u32 i = 0; i < LEVEL_ENTRIES; i++) {
		u64 entry = READ_ONCE(root[i]);

		if (entry & PTE_PRESENT && (!model || (entry ^ model[i]) & PTE_FRAME))
			descend(survey, kd_table_of(entry), kd_root_level() - 1,
				is_programs && i < USER_ENTRIES);
	}
}

/* With page-table isolation, user mode's root is the next page. It leads to no other table. */
static void visit_program(struct survey *survey, u64 *root)
{
	visit_root(survey, root, init_top_pgt, true);
	if (kd_has_pti)
		survey->visit(survey, root + LEVEL_ENTRIES, KD_ROOT);
}

static void visit_kernel(struct survey *survey)
{
	u64 *own = kd_table_of(kofferdam_boot_root), *firmware = NULL;

#if HAS__efi_mm
	firmware = *(u64 **)(efi_mm + OFFSET__mm_struct__pgd);
#endif
	visit_root(survey, own, NULL, false);
	if (kd_has_pti)
		visit_root(survey, own + LEVEL_ENTRIES, NULL, false);
	if (firmware)
		visit_root(survey, firmware, own, false);
	visit_root(survey, kd_realmode_root(), own, false);
}

/* Takes no lock, so it returns false if a root has left the list from under it. */
static bool each_program(struct survey *survey, void (*act)(struct survey *survey, u64 *root))
{
	const struct list_head *link = READ_ONCE(pgd_list.next);

	for (ulong left = max_pfn; link != &pgd_list; link = READ_ONCE(link->next)) {
		if (!page_with(link) || !left--)
			return false;
		act(survey, (u64 *)page_address(page_with(link)));
	}
	return true;
}

static int visit_all(void *survey)
{
	u32 previous = kd_open_tables();

	visit_kernel(survey);
	each_program(survey, visit_program);
	kofferdam_close(previous);
	return 0;
}

static void survey_stopped(struct survey *survey)
{
	survey->is_exact = true;
	survey->tables = survey->unkeyed = survey->listed = 0;
	kd_stop_machine(visit_all, survey);
}

/*
 * The image has a mapping of its own. The tables that the kernel booted with lie there, and it
 * covers free memory too: gaps, init code, and the rest of its last large page.
 */
static ulong alias_of(const u64 *table)
{
	ulong address = image_address((ulong)table);
	const void *end = (void *)(((ulong)_end + PMD_SIZE - 1) & -PMD_SIZE);

	return within(address, _stext, end) && kd_entry_at(address) ? address : 0;
}

/* The monitor's data holds the tables of the real-mode trampoline. */
static bool is_keyed(const u64 *table)
{
	u64 entry = kd_entry_at((ulong)table);

	return kd_key_of(entry) == KD_KEY_MONITOR ||
	       (kd_key_of(entry) == KD_KEY_TABLES && kd_mark_of(entry) &&
		(!alias_of(table) || kd_key_at(alias_of(table)) == KD_KEY_TABLES));
}

static void put_key(u64 *entry, u64 mark)
{
	__atomic_fetch_and(entry, ~KD_OUR_BITS, __ATOMIC_RELAXED);
	__atomic_fetch_or(entry, (u64)KD_KEY_TABLES << PTE_KEY_SHIFT | mark << KD_MARK_SHIFT,
			  __ATOMIC_RELAXED);
}

/* No table can be freed now, but neither can a large page be split. Those are listed. */
static bool adopt(struct survey *survey, u64 *table, enum kd_mark mark)
{
	ulong alias;

	if (is_keyed(table))
		return true;
	alias = alias_of(table);
	if (!small_entry((ulong)table)) {
		add_to_list(survey, (ulong)table);
	} else if (alias && !small_entry(alias)) {
		add_to_list(survey, alias);
	} else {
		put_key(small_entry((ulong)table), mark);
		if (alias)
			put_key(small_entry(alias), KD_NO_TABLE);
	}
	return true;
}

/* Key every table. The pool is on, so that no new one needs it. Sleeps. */
int kd_tables_adopt(void)
{
	struct survey survey = { .visit = adopt };
	bool can_go_on = true;

	for (u32 round = 0; can_go_on && round < ROUNDS; round++) {
		survey_stopped(&survey);
		flush_tlb_all();
		if (!survey.listed)
			break;
		if (survey.listed > survey.room)
			can_go_on = make_room(&survey);
		else
			kd_for_each(address, survey.list, survey.list + survey.listed) {
				kd_table_pool_tend();
				can_go_on &= small_entry(*address) || kd_retag_split(*address);
			}
	}
	vfree(survey.list);
	return survey.listed ? -ENOMEM : 0;
}

/* Any context. */
void kd_tables_adopt_soon(void)
{
	WRITE_ONCE(is_wanted, true);
	kd_keeper_wake();
}

/* In the keeper. The table that it is about may not be in use yet. */
void kd_tables_tend(void)
{
	kd_table_pool_tend();
	if (!__atomic_exchange_n(&is_wanted, false, __ATOMIC_RELAXED))
		return;
	synchronize_rcu();
	kd_tables_adopt();
}

/* While programs run, only a page with a mark is sure to stay mapped. */
static bool count(struct survey *survey, u64 *table, enum kd_mark mark __unused)
{
	bool has_key = is_keyed(table);

	survey->tables++;
	survey->unkeyed += !has_key;
	return has_key || survey->is_exact;
}

static void list_root(struct survey *survey, u64 *root)
{
	add_to_list(survey, (ulong)root);
}

static bool list_roots(struct survey *survey)
{
	for (u32 round = 0; round < ROUNDS; round++) {
		ulong flags = irq_save();
		bool is_whole;

		survey->listed = 0;
		is_whole = each_program(survey, list_root);
		irq_restore(flags);
		if (survey->listed <= survey->room ? is_whole : !make_room(survey))
			return survey->list;
	}
	return false;
}

/*
 * The checker. A table can be freed and used again while it looks, and then seems to lead to
 * anything. So it stops the CPUs and looks again, but only if it has found fault. Needs kd_lock.
 */
void kd_tables_check(struct kd_tables *tables)
{
	struct survey survey = { .visit = count };
	bool has_roots = list_roots(&survey);

	kd_pages_lock();
	visit_kernel(&survey);
	kd_for_each(root, survey.list, survey.list + (has_roots ? survey.listed : 0))
		visit_program(&survey, (u64 *)*root);
	kd_pages_unlock();
	vfree(survey.list);
	if (survey.unkeyed || !has_roots)
		survey_stopped(&survey);
	*tables = (struct kd_tables){ survey.tables, survey.unkeyed, kd_table_pool_bytes() };
}
