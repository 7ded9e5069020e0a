// SPDX-License-Identifier: GPL-2.0
/*
 * Go over every page table: to key those that did not come from the pool, and to check. No CPU is
 * stopped. The walk watches the tables on its path, reads each with interrupts off for one table's
 * length at most, and yields in between. It relies on the kernel unlinking a table before freeing
 * it.
 */
#include "pks/cpu.h"
#include "pks/pages.h"
#include "pks/watch.h"
#include "text/adapt.h"
#include "pgtable/pgtable.h"

#define USER_ENTRIES (LEVEL_ENTRIES / 2)
#define PMD_LEVEL 2
#define WALK_SLOTS ((1UL << KD_WALK_SLOTS) - 1)
/* The most passes over one program's tables, or one list of deposits, while it keeps changing. */
#define PASSES 4
#define LOCK_ATTEMPTS 200
#define NO_PAGE_TYPE (-1)

union ptdesc {
	MEMBER(ptdesc, pmd_huge_pte, const union page *);
};

union mm_struct {
	MEMBER(mm_struct, pgd, u64 *);
	MEMBER(mm_struct, mm_users, int);
	MEMBER(mm_struct, mmap_lock, char[SIZE__mm_struct__mmap_lock]);
};

struct survey {
	/* Whether to key the unkeyed tables. If not, they are only counted, and not looked into. */
	bool adopts;
	ulong tables, unkeyed;
	int error;
};

extern struct list_head pgd_list;
extern char pgd_lock[];
extern const union mm_struct efi_mm;

union mm_struct *mm_alloc(void);
union mm_struct *pgd_page_get_mm(const union page *root);
void mmput(union mm_struct *mm);
void mmput_async(union mm_struct *mm);
int down_read_trylock(void *semaphore);
void up_read(void *semaphore);

/* Not with interrupts off, since a holder of pgd_lock may be waiting for this CPU to flush. */
#if KD_REAL_TIME
void rt_spin_lock(void *lock);
void rt_spin_unlock(void *lock);
#define lock_roots() rt_spin_lock(pgd_lock)
#define unlock_roots() rt_spin_unlock(pgd_lock)
#else
void _raw_spin_lock_bh(void *lock);
void _raw_spin_unlock_bh(void *lock);
#define lock_roots() _raw_spin_lock_bh(pgd_lock)
#define unlock_roots() _raw_spin_unlock_bh(pgd_lock)
#endif

/* Allows one walk at a time. Nests inside kd_lock; module loading never takes it. */
static union mutex lock __core_writes;
static bool on;

static bool goes_on(struct survey *survey)
{
	if (!READ_ONCE(on))
		survey->error = -ENODEV;
	return !survey->error;
}

static u32 count_unkeyed(struct kd_watch watch, bool adopts)
{
	u32 unkeyed = 0;

	/* No hook has seen the link, if it was written to a table without a key. */
	if (KD_SEALS_TABLES && adopts && kd_mark_of(kd_entry_at((ulong)watch.table)) == KD_LOOSE)
		kd_pgtable_mark(watch.table, watch.mark);
	/* Test the slot first, because the refill thread frees it after keying the table. */
	if (!adopts && kd_unkeyed_table_slot(watch.table))
		return 0;
	for (u32 i = 0; i < watch.pages; i++)
		unkeyed += !kd_pgtable_has_key(watch.table + i * LEVEL_ENTRIES);
	return unkeyed;
}

/* Deal with the table that a slot watches. Returns whether to look into it. */
static bool visit(struct survey *survey, u32 slot)
{
	u32 previous = survey->adopts ? kd_open_tables() : 0, unkeyed = 0;
	ulong flags = irq_save();
	struct kd_watch watch = kd_watch_claim(slot);

	if (watch.table) {
		unkeyed = count_unkeyed(watch, survey->adopts);
		survey->tables += watch.pages;
		survey->unkeyed += unkeyed;
		kd_watch_release(slot, watch);
	}
	irq_restore(flags);
	kofferdam_close(previous);
	if (unkeyed && survey->adopts && !kd_pgtable_key_watched(slot, false))
		survey->error = -ENOMEM;
	kd_yield();
	return watch.table && (!unkeyed || survey->adopts) && goes_on(survey);
}

static bool is_same_link(u64 entry, u64 other)
{
	return !((entry ^ other) & (PTE_FRAME | PTE_LARGE | PTE_PRESENT));
}

/*
 * Have the next level's slot watch the first table that this level's links to, from `*index` on.
 * Links that it has in common with `model`, if there is one, are left out. False if there is none.
 */
static bool watch_child(u32 level, u32 *index, const u64 *model)
{
	ulong flags = irq_save();
	struct kd_watch parent = kd_watch_claim(level);
	bool found = false;

	for (u32 i = *index; parent.table && !found && i < LEVEL_ENTRIES; i++) {
		u64 entry = READ_ONCE(parent.table[i]);

		if (!kd_is_link(entry, level) || (model && is_same_link(entry, model[i])))
			continue;
		kd_watch_set(level - 1, (struct kd_watch){ kd_pgtable_of(entry), level - 1, 1 });
		found = is_same_link(entry, READ_ONCE(parent.table[i]));
		*index = i;
	}
	if (parent.table)
		kd_watch_release(level, parent);
	irq_restore(flags);
	return found;
}

/* The struct page with this link in a list, or NULL if the link is a poison or was changing. */
static const union page *page_with(const void *link)
{
	ulong offset = (ulong)link - offsetof(union page, lru) - (ulong)vmemmap_base;
	const union page *page = vmemmap_base + offset / sizeof(*page);

	return offset / sizeof(*page) < max_pfn && !(offset % sizeof(*page)) &&
			       kd_entry_at((ulong)page)
		       ? page
		       : NULL;
}

/* Each huge page of a program has a table deposited with its PMD table, for when it is split. */
static const union page *first_deposit(const u64 *pmd __unused)
{
#if HAS__pgtable_trans_huge_deposit && !OPTIONAL_SIZE__mm_struct__pmd_huge_pte
	return READ_ONCE(((union ptdesc *)page_at((ulong)pmd))->pmd_huge_pte);
#else
	return NULL;
#endif
}

/* A cursor in a ring of deposited tables. Slots 0 and 1 take turns to watch them. */
struct deposits {
	const union page *first, *current;
	/* The page type of the first deposit, which every table must have. */
	int type;
	u32 count;
	bool has_changed;
};

/* The caller has claimed the PMD table. Each deposit or withdrawal changes the list's head. */
static bool watch_deposit(struct deposits *list, const u64 *pmd, const void *link)
{
	const union page *page = page_with(link);
	int type;

	if (!page)
		return false;
	kd_watch_set(list->count % 2, (struct kd_watch){ (u64 *)page_address(page), 1, 1 });
	type = READ_ONCE(page->_mapcount);
	barrier();
	if (!list->count++)
		list->type = type;
	list->current = page;
	return first_deposit(pmd) == list->first && type == list->type && type != NO_PAGE_TYPE;
}

static bool next_deposit(struct deposits *list)
{
	ulong flags = irq_save();
	struct kd_watch pmd = kd_watch_claim(PMD_LEVEL);
	bool has_more = false;

	if (pmd.table) {
		const void *link = NULL;

		if (list->count)
			link = READ_ONCE(list->current->lru.next);
		else if ((list->first = first_deposit(pmd.table)))
			link = &list->first->lru;
		has_more = list->count ? link != &list->first->lru : list->first != NULL;
		list->has_changed = has_more ? !watch_deposit(list, pmd.table, link)
					     : first_deposit(pmd.table) != list->first;
		kd_watch_release(PMD_LEVEL, pmd);
	}
	irq_restore(flags);
	return has_more && !list->has_changed && list->count <= LEVEL_ENTRIES;
}

static void visit_deposits(struct survey *survey)
{
	for (u32 pass = survey->adopts ? PASSES : 1; pass; pass--) {
		struct deposits list = {};

		while (goes_on(survey) && next_deposit(&list))
			visit(survey, (list.count - 1) % 2);
		if (!list.has_changed)
			break;
	}
}

/* Deposits come before links, since splitting a huge page makes one into the other. */
static void descend(struct survey *survey, u32 level, const u64 *model, bool is_programs)
{
	if (!visit(survey, level) || level == 1)
		return;
	if (is_programs && level == PMD_LEVEL)
		visit_deposits(survey);
	for (u32 i = 0; goes_on(survey) && watch_child(level, &i, model); i++)
		descend(survey, level - 1, NULL, is_programs && (!model || i < USER_ENTRIES));
}

static void watch_root(u64 *root, u32 pages)
{
	kd_watch_set(kd_root_level(), (struct kd_watch){ root, KD_ROOT, pages });
}

static void visit_kernel_root(struct survey *survey, u64 *root, const u64 *model)
{
	watch_root(root, 1);
	descend(survey, kd_root_level(), model, false);
}

static void visit_kernel(struct survey *survey)
{
	u64 *own = kd_pgtable_of(kofferdam_boot_root);

	visit_kernel_root(survey, own, NULL);
	if (kd_has_pti)
		visit_kernel_root(survey, own + LEVEL_ENTRIES, NULL);
#if HAS__efi_mm
	if (efi_mm.pgd)
		visit_kernel_root(survey, efi_mm.pgd, own);
#endif
	visit_kernel_root(survey, kd_realmode_root(), own);
}

/*
 * A reference to the address space whose root is watched, or NULL if that is ending. The root has
 * had a link, so mm_init() can no longer fail and free the mm regardless of its count.
 */
static union mm_struct *get_watched_mm(void)
{
	ulong flags = irq_save();
	struct kd_watch root = kd_watch_claim(kd_root_level());
	union mm_struct *mm = root.table ? pgd_page_get_mm(page_at((ulong)root.table)) : NULL;
	int users = mm ? READ_ONCE(mm->mm_users) : 0;

	while (users && !__atomic_compare_exchange_n(&mm->mm_users, &users, users + 1, false,
						     __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
		;
	if (root.table)
		kd_watch_release(kd_root_level(), root);
	irq_restore(flags);
	return users ? mm : NULL;
}

/* The lock's holder may be waiting for a server that is down, so this gives up in the end. */
static bool lock_mappings(union mm_struct *mm)
{
	for (u32 left = LOCK_ATTEMPTS; left; left--, msleep(1))
		if (down_read_trylock(mm->mmap_lock))
			return true;
	return false;
}

/*
 * mremap() can move a table behind the walk. So a program that had tables without a key is gone
 * over again, with its mappings locked for reading. The splitting of large pages is done by then.
 */
static void visit_program(struct survey *survey)
{
	ulong unkeyed = survey->unkeyed, tables = survey->tables;
	union mm_struct *mm;
	bool is_locked;

	descend(survey, kd_root_level(), init_top_pgt, true);
	if (!survey->adopts || survey->unkeyed == unkeyed ||
	    survey->tables - tables <= 1UL + kd_has_pti || !(mm = get_watched_mm()))
		return;
	is_locked = lock_mappings(mm);
	for (u32 pass = 1; pass < PASSES && survey->unkeyed != unkeyed; pass++) {
		unkeyed = survey->unkeyed;
		descend(survey, kd_root_level(), init_top_pgt, true);
	}
	if (is_locked)
		up_read(mm->mmap_lock);
	mmput_async(mm);
}

/* With page-table isolation, user mode's root is the next page. It leads to no other table. */
static bool watch_next_root(struct list_head *cursor)
{
	struct list_head *link;

	lock_roots();
	link = cursor->next;
	if (link != &pgd_list) {
		list_del(cursor);
		list_add(cursor, link);
		watch_root((u64 *)page_address((void *)link - offsetof(union page, lru)),
			   1 + kd_has_pti);
	}
	unlock_roots();
	return link != &pgd_list;
}

/* The root of an empty address space serves as a cursor in pgd_list, which is newest first. */
static void visit_programs(struct survey *survey)
{
	union mm_struct *cursor = mm_alloc();

	if (!cursor) {
		survey->error = -ENOMEM;
		return;
	}
	while (goes_on(survey) && watch_next_root(&page_at((ulong)cursor->pgd)->lru))
		visit_program(survey);
	mmput(cursor);
}

/* Needs the lock. */
static int walk(struct survey *survey)
{
	if (!goes_on(survey))
		return survey->error;
	__atomic_fetch_or(&kd_watch_slots, WALK_SLOTS, __ATOMIC_SEQ_CST);
	/*
	 * Removing memory is the one case where the kernel frees a table before unlinking it. A
	 * check need not wait for that, since it writes nothing and reads only tables that have
	 * their key.
	 */
	if (survey->adopts) {
		get_online_mems();
		visit_kernel(survey);
		put_online_mems();
	} else {
		visit_kernel(survey);
	}
	visit_programs(survey);
	for (u32 slot = 0; slot < KD_WALK_SLOTS; slot++)
		kd_watch_clear(slot);
	__atomic_fetch_and(&kd_watch_slots, ~WALK_SLOTS, __ATOMIC_RELEASE);
	return survey->error;
}

/* Key every table. The pool must be on, so that new tables come with the key. Sleeps. */
int kd_pgtables_adopt(void)
{
	struct survey survey = { .adopts = true };

	mutex_lock(&lock);
	walk(&survey);
	if (survey.unkeyed)
		flush_tlb_all();
	mutex_unlock(&lock);
	return survey.error;
}

/* Count tables, and those with no key. Needs no kd_lock. -ENODEV if tables are not being keyed. */
int kd_pgtables_check(struct kd_tables *tables)
{
	struct survey survey = {};

	mutex_lock(&lock);
	if (!walk(&survey))
		*tables = (struct kd_tables){ survey.tables, survey.unkeyed,
					      kd_pgtable_pool_bytes() };
	mutex_unlock(&lock);
	return survey.error;
}

void kd_pgtables_init(void)
{
	__mutex_init(&lock, "kofferdam tables", NULL);
}

/* These two need kd_lock. Tables start after the heaps, and stop before them. */
int kd_pgtables_start(void)
{
	int error = kd_pgtable_pool_start();

	kd_set(on, !error);
	return error ?: kd_pgtables_adopt();
}

/* A walk that is under way ends at its next table. */
void kd_pgtables_stop(void)
{
	kd_set(on, false);
	mutex_lock(&lock);
	kd_pgtable_pool_stop();
	mutex_unlock(&lock);
}
