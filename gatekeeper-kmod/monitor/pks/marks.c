// SPDX-License-Identifier: GPL-2.0
/* The marks that identify a page as a page table; see paging.h. */
#include "pks/pages.h"

/* Any context. The address may be in any mapping of the page. */
bool kd_is_table(ulong address)
{
	return kd_mark_of(kd_entry_at(kd_direct_address(address)));
}

/* Change a table's mark. Needs writable tables, but no flush: no CPU caches these bits. */
void kd_pgtable_mark(const void *table, enum kd_mark mark)
{
	u64 *entry = kd_small_entry((ulong)table);
	u64 was = entry ? READ_ONCE(*entry) : 0;

	/* A revert may be removing the mark meanwhile. */
	while (kd_mark_of(was) &&
	       !__atomic_compare_exchange_n(entry, &was,
					    (was & ~KD_MARK_MASK) | (u64)mark << KD_MARK_SHIFT,
					    false, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
		;
}
