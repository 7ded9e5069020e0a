// SPDX-License-Identifier: GPL-2.0
/* Give a single page table its key. */
#include "pks/filter.h"
#include "pks/pages.h"
#include "pks/watch.h"
#include "pgtable/pgtable.h"

/*
 * A table's address in the kernel image's mapping, or 0. The tables that the kernel booted with lie
 * there, and it covers free memory too: gaps, init code, and the rest of its last large page.
 */
static ulong alias_of(ulong table)
{
	ulong address = image_address(table);
	const void *end = (void *)(((ulong)_end + PMD_SIZE - 1) & -PMD_SIZE);

	return within(address, _stext, end) && kd_entry_at(address) ? address : 0;
}

/* Any context. The monitor's data holds the tables of the real-mode trampoline. */
bool kd_pgtable_has_key(const u64 *table)
{
	u64 entry = kd_entry_at((ulong)table);
	ulong alias = alias_of((ulong)table);

	return kd_key_of(entry) == KD_KEY_MONITOR ||
	       (kd_key_of(entry) == KD_KEY_TABLES && kd_mark_of(entry) &&
		(!alias || kd_key_at(alias) == KD_KEY_TABLES));
}

static void put_key(u64 *entry, u64 mark)
{
	u64 was = READ_ONCE(*entry), bits = (u64)KD_KEY_TABLES << PTE_KEY_SHIFT;

	while (!kd_swap_our_bits(entry, &was, bits | mark << KD_MARK_SHIFT))
		;
}

/* Returns 0, or an address whose large page has to be split first. Needs writable tables. */
static ulong try_to_key(struct kd_watch watch)
{
	for (u32 i = 0; i < watch.pages; i++) {
		ulong table = (ulong)watch.table + i * PAGE_SIZE, alias = alias_of(table);

		if (kd_pgtable_has_key((u64 *)table))
			continue;
		if (!kd_small_entry(table))
			return table;
		if (alias && !kd_small_entry(alias))
			return alias;
		if (alias)
			put_key(kd_small_entry(alias), KD_NO_TABLE);
		put_key(kd_small_entry(table), watch.mark);
		kd_filter_follow(table, 1);
	}
	return 0;
}

/*
 * Key the table that a slot watches, unless it is freed first. With `is_last_use` the slot ceases
 * to watch it in the same step. The key holds after the next flush of all TLBs. Returns false if
 * there is no memory to split a large page. Sleeps.
 */
bool kd_pgtable_key_watched(u32 slot, bool is_last_use)
{
	for (ulong split = 0, large;; split = large) {
		u32 previous = kd_open_tables();
		ulong flags = irq_save();
		struct kd_watch watch = kd_watch_claim(slot);

		large = watch.table ? try_to_key(watch) : 0;
		if (watch.table)
			kd_watch_release(slot, is_last_use && !large ? (struct kd_watch){} : watch);
		irq_restore(flags);
		kofferdam_close(previous);
		if (!large)
			return true;
		kd_pgtable_pool_refill();
		if (large == split || !kd_retag_split(large))
			return false;
	}
}
