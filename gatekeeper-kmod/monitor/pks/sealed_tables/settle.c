// SPDX-License-Identifier: GPL-2.0
/* Mark the level of each new table that a key change has made by splitting a large page. */
#include "pks/pages.h"
#include "pks/sealed_tables/settle.h"
#include "pks/watch.h"

static void settle(ulong address)
{
	const u64 *table = init_top_pgt;

	for (u32 level = kd_root_level(); level > 1; level--) {
		u64 entry = READ_ONCE(table[address / LEVEL_SIZE(level) % LEVEL_ENTRIES]);

		if (!kd_is_link(entry, level))
			break;
		table = kd_pgtable_of(entry);
		if (!kd_unkeyed_table_link(table, level - 1) &&
		    kd_mark_of(kd_entry_at((ulong)table)) == KD_LOOSE)
			kd_pgtable_mark(table, level - 1);
	}
}

/*
 * Call after changing these pages' keys, with the tables still writable. In a kernel with no
 * setters such as native_set_pte() to hook, the monitor has not seen the new tables being linked.
 */
void kd_pgtables_settle(ulong start, ulong count)
{
	for (ulong at = start; !KD_HOOKS_SETTERS && at < start + count * PAGE_SIZE;
	     at += PAGE_SIZE) {
		ulong direct = kd_direct_address(at);

		settle(at);
		settle(direct);
		settle(image_address(direct));
	}
}
