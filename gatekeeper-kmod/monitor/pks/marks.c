// SPDX-License-Identifier: GPL-2.0
/* The marks by which page tables are known; see paging.h. */
#include "pks/pages.h"

/* Any context, and any mapping of the page. */
bool kd_is_table(ulong address)
{
	return kd_mark_of(kd_entry_at(kd_direct_address(address)));
}

/* Needs writable tables. No CPU caches these bits. */
void kd_table_mark(const void *table, enum kd_mark mark)
{
	u64 *entry = kd_small_entry((ulong)table);
	u64 was = entry ? READ_ONCE(*entry) : 0;

	/* A revert may be taking it off. */
	while (kd_mark_of(was) &&
	       !__atomic_compare_exchange_n(entry, &was,
					    (was & ~KD_MARK_MASK) | (u64)mark << KD_MARK_SHIFT,
					    false, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
		;
}
