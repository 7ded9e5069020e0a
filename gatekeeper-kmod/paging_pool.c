// SPDX-License-Identifier: GPL-2.0
/*
 * New page tables come from pages that have their key already, and return there. As in the page
 * allocator, each CPU keeps a few. The shelves are the core's data, and so cost it no switch. A
 * block on a shelf has a reference, or memory hotplug would take it for free and wait for ever.
 */
#include "monitor.h"

#define BATCH 8
/* Blocks that are kept for callers who cannot wait, such as the splitting of a large page. */
#define RESERVE 12
/* And of those, for the splits that the pool itself needs in order to grow. */
#define LAST_RESERVE 4
#define FIRST_CHUNK_ORDER 4
#define LAST_CHUNK_ORDER 9
/* A shelf keeps this many pages, or this share of all memory if that is more. */
#define LEAST_SURPLUS 128
#define SURPLUS_SHARE 1024
#define TRIMMED 32
#define KEEPER_MILLISECONDS 200

extern const ulong _totalram_pages;
union page *alloc_pages(u32 gfp, u32 order);
void clear_page_erms(void *page);

static bool on;
static struct kd_shelf common[KD_TABLE_ORDERS] __core_writes;
static bool locked __core_writes;
/* All that the kernel has been asked for and not given back, less tables from before. */
static long grown __core_writes;

/* From any rights: code that a tracer has diverted would otherwise take a step for each byte. */
static struct kd_held enter(void)
{
	return KD_SEALS_TABLES ? kd_enter_sealed() : (struct kd_held){ .flags = irq_save() };
}

/* These need enter(). */
static void push(struct kd_shelf *shelf, void **block)
{
	*block = shelf->first;
	shelf->first = block;
	WRITE_ONCE(shelf->count, shelf->count + 1);
}

static void *pop(struct kd_shelf *shelf)
{
	void **block = shelf->first;

	if (block) {
		shelf->first = *block;
		WRITE_ONCE(shelf->count, shelf->count - 1);
	}
	return block;
}

/* One of the two is a common shelf. */
static void move(struct kd_shelf *from, struct kd_shelf *to, ulong count, ulong spared)
{
	kd_spin_lock(&locked);
	for (; count && from->count > spared; count--)
		push(to, pop(from));
	store_release(locked, false);
}

static void mark_block(void *block, u32 order, enum kd_mark mark)
{
	for (u32 i = 0; KD_SEALS_TABLES && i < 1u << order; i++)
		kd_table_mark(block + i * PAGE_SIZE, mark);
}

/* As the page allocator does it on any CPU that has PKS. */
static void clear(void *block, u32 order)
{
	for (u32 i = 0; i < 1u << order; i++) {
		void *page = block + i * PAGE_SIZE;
#if HAS__clear_page_erms
		clear_page_erms(page);
#else
		ulong size = PAGE_SIZE;

		asm volatile("rep stosb" : "+D"(page), "+c"(size) : "a"(0) : "memory");
#endif
	}
}

static bool is_short(u32 order)
{
	return READ_ONCE(common[order].count) < (order ? RESERVE + 2 : RESERVE + 2 * BATCH);
}

static bool has_surplus(u32 order, ulong margin)
{
	ulong pages = READ_ONCE(common[order].count) << order;

	return pages > LEAST_SURPLUS + margin && pages > _totalram_pages / SURPLUS_SHARE + margin;
}

/* A cleared block, unless that would leave fewer than `spared` on the common shelf. */
static void *take(u32 order, enum kd_mark mark, ulong spared)
{
	struct kd_held held = enter();
	struct kd_shelf *own = &kd_cpu(cpu_number())->shelves[order];
	void *block = NULL;

	/* A revert sends an interrupt between switching this off and emptying the shelves. */
	if (READ_ONCE(on)) {
		if (!own->count) {
			move(&common[order], own, spared == RESERVE ? BATCH >> order : 1, spared);
			if (is_short(order))
				kd_keeper_wake();
		}
		block = pop(own);
	}
	/* The core can write the shelves. */
	if (KD_SEALS_TABLES && block && kd_mark_of(kd_entry_at((ulong)block)) != KD_POOLED)
		panic("kofferdam: the pool of page tables has been overwritten\n");
	if (block && kd_frames_are_sound(page_at((ulong)block), order)) {
		clear(block, order);
		mark_block(block, order, mark);
	} else {
		block = NULL;
	}
	kd_leave(held);
	return block;
}

static void shelve(void *block, u32 order)
{
	struct kd_shelf *own = &kd_cpu(cpu_number())->shelves[order];

	mark_block(block, order, KD_POOLED);
	store_release(page_at((ulong)block)->_refcount, 1);
	push(own, block);
	if (own->count <= 2UL * BATCH >> order)
		return;
	move(own, &common[order], BATCH >> order, 0);
	if (has_surplus(order, 4 * TRIMMED))
		kd_keeper_wake();
}

/* Take a block with no reference or charge left. False if it is no table. Any context but NMI. */
bool kd_table_pool_give(union page *page, u32 order)
{
	/* kd_retag_nothing() ends with an interrupt, so a mark that is seen now has its pool. */
	ulong flags = irq_save(), next;
	void *block = (void *)page_address(page);
	bool is_table = kd_mark_of(kd_walk((ulong)block, &next)), is_half = false;

	if (is_table && kd_frames_are_sound(page, order)) {
		struct kd_held held = enter();

		kd_frames_clean(page, order);
		/* The unused half of a root from before has no mark. */
		is_half = order && !kd_is_table((ulong)block + PAGE_SIZE);
		shelve(block, order && !is_half);
		kd_leave(held);
	}
	irq_restore(flags);
	if (is_half)
		kd_frames_release(page + 1);
	return is_table;
}

static bool add_chunk(union page *page, u32 size, u32 order)
{
	ulong start = page_address(page);
	struct kd_shelf fresh = {};
	struct kd_held held;

	/* A page with a mark comes back here, whoever frees it. */
	if (!kd_retag_tables(start, 1 << size)) {
		if (kd_retag(start, PAGE_SIZE << size, KD_KEY_HEAP))
			__free_pages(page, size);
		return false;
	}
	kd_frames_clean(page, size);
	held = enter();
	for (ulong at = 0; at < PAGE_SIZE << size; at += PAGE_SIZE << order) {
		if (at)
			store_release(page_at(start + at)->_refcount, 1);
		push(&fresh, (void *)start + at);
	}
	move(&fresh, &common[order], fresh.count, 0);
	atomic_add(grown, 1 << size);
	kd_leave(held);
	return true;
}

/* Large chunks split fewer large pages. Only a single block is worth what the caller would do. */
static bool grow(u32 order, u32 gfp)
{
	long *users = kd_heap_enter();
	u32 size = FIRST_CHUNK_ORDER, quiet = GFP__NOWARN | GFP__NORETRY;
	union page *page = NULL;
	bool has_grown;

	while (size < LAST_CHUNK_ORDER && READ_ONCE(grown) >= 4L << size)
		size++;
	gfp &= ~(GFP__ACCOUNT | GFP__COMP | GFP__ZERO);
	for (size++; users && !page && size-- > order;)
		page = alloc_pages(size > order ? (gfp | quiet) & ~GFP__DIRECT_RECLAIM : gfp, size);
	has_grown = page && add_chunk(page, size, order);
	kd_heap_leave(users);
	return has_grown;
}

/*
 * Only a program's table, which is charged to it, is worth growing the pool for on the spot. The
 * kernel's own may be for whoever a change of keys is waiting for, so those wait for the keeper.
 */
static __attribute__((noinline)) void *take_slowly(u32 gfp, u32 order, enum kd_mark mark,
						   bool splits)
{
	bool can_grow = gfp & GFP__ACCOUNT && kd_may_retag(gfp);
	u32 patience = !can_grow && gfp & GFP__DIRECT_RECLAIM && kd_can_sleep();
	/* The monitor's changes of keys set this flag. */
	ulong spared =
		order || (splits && current_task()->flags & PF_MEMALLOC_NOIO) ? 0 : LAST_RESERVE;
	void *block = NULL;

	while (!block && can_grow && grow(order, gfp))
		block = take(order, mark, RESERVE);
	block = block ?: take(order, mark, spared);
	for (patience *= KEEPER_MILLISECONDS; !block && patience && READ_ONCE(on); patience -= 10) {
		msleep(10);
		block = take(order, mark, spared);
	}
	return block;
}

/* Returns whether that settles it. If not, the kernel's table gets its key a moment later. */
static bool get(union page **page, u32 gfp, u32 order, enum kd_mark mark, bool splits)
{
	void *block;

	if (order >= KD_TABLE_ORDERS)
		return false;
	block = take(order, mark, RESERVE) ?: take_slowly(gfp, order, mark, splits);
	*page = block ? kd_frames_issue(page_at((ulong)block), order, gfp) : NULL;
	if (block || !READ_ONCE(on))
		return block;
	if (!KD_SEALS_TABLES)
		kd_tables_adopt_soon();
	return KD_SEALS_TABLES;
}

/* The pool has come on while the kernel was finding this, so `apply` may have missed it. */
static bool is_late(ulong result, bool is_address, u32 order, bool was_on)
{
	if (!result || was_on || !READ_ONCE(on))
		return false;
	__free_pages(is_address ? page_at(result) : (union page *)result, order);
	return true;
}

/* One for each allocator that a maker of tables calls, and each kind of table. These may sleep. */
#define TABLE_SOURCE(hook, source, mark, splits, gives_address, takes_order)                       \
	ulong source_of_##hook(u32 gfp, u32 order, int node, void *nodes) asm(#source);            \
	ulong kd_hook_##hook(u32 gfp, u32 order, int node, void *nodes)                            \
	{                                                                                          \
		union page *page;                                                                  \
		ulong result;                                                                      \
		bool was_on;                                                                       \
		order = takes_order ? order : 0;                                                   \
		kd_sleeper_enter();                                                                \
		do {                                                                               \
			was_on = READ_ONCE(on);                                                    \
			if (was_on && get(&page, gfp, order, mark, splits))                        \
				result = page && gives_address ? page_address(page) : (ulong)page; \
			else                                                                       \
				result = source_of_##hook(gfp, order, node, nodes);                \
		} while (is_late(result, gives_address, order, was_on));                           \
		kd_sleeper_leave();                                                                \
		return result;                                                                     \
	}
KD_TABLE_SOURCES(TABLE_SOURCE)

static u32 unshelve(struct kd_shelf *shelf, u32 order, union page **pages)
{
	struct kd_held held = enter();
	struct kd_shelf taken = {};
	u32 count = 0;

	move(shelf, &taken, TRIMMED >> order, 0);
	for (void *block; (block = pop(&taken));)
		for (u32 i = 0; i < 1u << order; i++)
			pages[count++] = page_at((ulong)block) + i;
	kd_leave(held);
	return count;
}

static void trim(u32 order)
{
	union page *pages[TRIMMED];
	u32 count = unshelve(&common[order], order, pages);

	/* The checker goes by marks. A page that keeps its mark comes back when it is freed. */
	kd_pages_lock();
	if (count)
		kd_retag_pages(pages, count);
	kd_pages_unlock();
	kd_for_each(page, pages, pages + count)
		kd_frames_release(*page);
	atomic_add(grown, -(long)count);
}

static bool refill(void)
{
	for (u32 order = 0; order < KD_TABLE_ORDERS; order++)
		while (is_short(order))
			if (!grow(order, (GFP_KERNEL & ~GFP__FS) | GFP__NOWARN | GFP__NORETRY))
				return false;
	return true;
}

/* In the keeper. */
void kd_table_pool_tend(void)
{
	if (!READ_ONCE(on))
		return;
	refill();
	for (u32 order = 0; order < KD_TABLE_ORDERS; order++) {
		for (u32 left = TRIMMED; left && has_surplus(order, 0); left--)
			trim(order);
		if (has_surplus(order, 0))
			kd_keeper_wake();
	}
}

/* These three need kd_lock. The heaps are on, and this is switched off before them. */
int kd_table_pool_start(void)
{
	if (!refill())
		return -ENOMEM;
	kd_set(on, true);
	/* For whoever has a table of the kernel's, and was preempted before linking it. */
	synchronize_rcu_tasks();
	return 0;
}

void kd_table_pool_stop(void)
{
	kd_set(on, false);
}

static void empty(struct kd_shelf *shelf, u32 order)
{
	union page *pages[TRIMMED];

	for (u32 count; (count = unshelve(shelf, order, pages));)
		kd_for_each(page, pages, pages + count)
			kd_frames_release(*page);
}

/* No page has a mark any more, so none can be on its way here. Tables in use stay as they are. */
void kd_table_pool_dissolve(void)
{
	for (u32 order = 0; order < KD_TABLE_ORDERS; order++) {
		empty(&common[order], order);
		kd_for_each_possible_cpu(cpu)
			empty(&kd_cpu(cpu)->shelves[order], order);
	}
	grown = 0;
}

ulong kd_table_pool_bytes(void)
{
	ulong bytes = 0;

	for (u32 order = 0; order < KD_TABLE_ORDERS; order++) {
		bytes += READ_ONCE(common[order].count) * PAGE_SIZE << order;
		kd_for_each_possible_cpu(cpu)
			bytes += READ_ONCE(kd_cpu(cpu)->shelves[order].count) * PAGE_SIZE << order;
	}
	return bytes;
}
