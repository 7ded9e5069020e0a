// SPDX-License-Identifier: GPL-2.0
/*
 * Key the aliases that vmap, vm_map_ram and ioremap make of keyed pages. Each page-table entry has
 * the key from the moment that it is written. These run in their callers' context, and may sleep.
 */
#include "kernel/sleepers.h"
#include "pks/filter.h"
#include "pks/pages.h"
#include "pks/vkeys/vkeys.h"
#include "heap/heap.h"

int ioremap_page_range(ulong start, ulong end, ulong physical, u64 protection);

static u64 with_key(u64 protection, u32 key)
{
	return protection | (u64)kd_mapped_key(key) << PTE_KEY_SHIFT;
}

/* A revert waits for leave() before it takes the keys off, so that no key is written afterwards. */
static long *enter(void)
{
	kd_sleeper_enter();
	return kd_heap_enter();
}

static int leave(long *users, int result)
{
	kd_heap_leave(users);
	kd_sleeper_leave();
	return result;
}

/* Older kernels pass a size, newer ones the end. Each run of pages with one key is one call. */
#define MAPPER(name, takes_end)                                                                  \
	int name(ulong start, ulong extent, u64 protection, union page **pages);                 \
	int kd_hook_##name(ulong start, ulong extent, u64 protection, union page **pages)        \
	{                                                                                        \
		ulong left = (takes_end ? extent - start : extent) / PAGE_SIZE, run;             \
		long *users = enter();                                                           \
		int error = 0;                                                                   \
		if (!users || !left)                                                             \
			return leave(users, name(start, extent, protection, pages));             \
		for (; left && !error; left -= run, pages += run, start += run * PAGE_SIZE) {    \
			u32 key = kd_key_at(page_address(*pages));                               \
			for (run = 1; run < left && kd_key_at(page_address(pages[run])) == key;) \
				run++;                                                           \
			error = name(start, run * PAGE_SIZE + (takes_end ? start : 0),           \
				     with_key(protection, key), pages);                          \
			kd_filter_follow(start, key ? run * PAGE_SIZE : 0);                      \
		}                                                                                \
		return leave(users, error);                                                      \
	}

#if HAS__vmap_small_pages_range_noflush
MAPPER(vmap_small_pages_range_noflush, true)
#elif HAS__map_kernel_range_noflush
MAPPER(map_kernel_range_noflush, false)
#endif

/* The kernel maps an area only whole. If its pages' keys differ, it gets one that protects all. */
int kd_hook_ioremap_page_range(ulong start, ulong end, ulong physical, u64 protection)
{
	long *users = enter();
	u32 keys = users ? kd_keys_between(physical, physical + end - start) : 0;
	u32 key = keys >> KD_KEY_CODE & 1 ? KD_KEY_CODE
		  : keys & (keys - 1)	  ? KD_KEY_MONITOR
		  : keys		  ? __builtin_ctz(keys)
					  : KD_KEY_HEAP;
	int error = ioremap_page_range(start, end, physical, with_key(protection, key));

	kd_filter_follow(start, key ? end - start : 0);
	return leave(users, error);
}
