// SPDX-License-Identifier: GPL-2.0
/*
 * Make the stores that lifter/vmlinux/hot_stores.py finds: to a count of pages, or to init_task.
 * Two changes of rights cost a fifth of the raise that such a store would cause.
 */
#include "x86/stores.h"
#include "tables/sgt.h"
#include "pks/cpu.h"
#include "pks/strict/level.h"

static bool may_write(ulong address, ulong size)
{
#define HOLDS(start, end) within(address, start, (end) - size + 1) ||
	if (KD_PAGE_COUNTERS(HOLDS) false)
		return true;
	kd_for_each(grant, kd_sgt.grants, kd_sgt.grants_end)
		if (size <= grant->size &&
		    address - (ulong)_stext - grant->offset <= grant->size - size)
			return true;
	return false;
}

/* Any context and any rights. Any other store is made with those rights, and may fault. */
void kd_make_hot_store(struct kd_store *store)
{
	ulong flags = irq_save();
	u32 rights = kd_this_cpu->cur_domain;
	bool switches = !kd_is_strict(rights) && may_write(store->address, kd_store_size(store));

	if (switches)
		kd_switch_rights(KD_RIGHTS_CORE);
	kd_store_run(store);
	if (switches)
		kd_switch_rights(rights);
	irq_restore(flags);
}
