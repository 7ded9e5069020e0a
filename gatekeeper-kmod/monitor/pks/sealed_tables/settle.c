// SPDX-License-Identifier: GPL-2.0
/* Give their levels to the tables that a change of keys has split off. */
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
		table = kd_table_of(entry);
		if (!kd_unkeyed_table_link(table, level - 1) &&
		    kd_mark_of(kd_entry_at((ulong)table)) == KD_LOOSE)
			kd_table_mark(table, level - 1);
	}
}

/*
 * The monitor has changed these pages, and still has the tables open. In a kernel that has no
 * setters to hook, it has not seen the links to the tables that it split off.
 */
void kd_tables_settle(ulong start, ulong count)
{
	for (ulong at = start; !KD_HOOKS_SETTERS && at < start + count * PAGE_SIZE;
	     at += PAGE_SIZE) {
		ulong direct = kd_direct_address(at);

		settle(at);
		settle(direct);
		settle(image_address(direct));
	}
}
