/* SPDX-License-Identifier: GPL-2.0 */
/* Charge a pool's pages to a memory cgroup, as the page allocator would. */
#pragma once

#include "memory.h"

/* OWNER is the memcg field of struct page. CHARGED tests it for a charge as kernel memory. */
#if OPTIONAL_SIZE__page__memcg_data
#define OWNER memcg_data
#define CHARGED 2
#elif OPTIONAL_SIZE__page__mem_cgroup
#define OWNER mem_cgroup
#define CHARGED ~0UL
#endif

int __memcg_kmem_charge_page(union page *page, u32 gfp, int order);
void __memcg_kmem_uncharge_page(union page *page, int order);

/* On a real-time kernel this takes a lock that may sleep. */
static inline void uncharge(union page *page __unused, u32 order __unused)
{
#if HAS____memcg_kmem_uncharge_page
	if (page->OWNER & CHARGED)
		__memcg_kmem_uncharge_page(page, order);
#endif
}

static inline bool charge(union page *page __unused, u32 order __unused, u32 gfp __unused)
{
#if HAS____memcg_kmem_charge_page
	return !(gfp & GFP__ACCOUNT) || !__memcg_kmem_charge_page(page, gfp, order);
#else
	return true;
#endif
}
