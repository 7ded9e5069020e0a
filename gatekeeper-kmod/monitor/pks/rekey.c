// SPDX-License-Identifier: GPL-2.0
/*
 * Change the key in an entry that maps nobody else's memory. Unlike kd_retag(), this takes no lock,
 * allocates nothing and tells no other CPU, so it works in reclaim and in atomic context.
 */
#include "pks/filter.h"
#include "pks/pages.h"

static bool set_key(ulong address, u32 key)
{
	u32 level;
	u64 *entry = lookup_address(address, &level), was = entry ? READ_ONCE(*entry) : 0;

	/* In vmalloc's space a large page lies within one area. */
	if (level != ENUM__pg_level__PG_LEVEL_4K && !in_vmalloc_space(address))
		return false;
	while (was & PTE_PRESENT)
		if (kd_swap_our_bits(entry, &was, (u64)key << PTE_KEY_SHIFT))
			return true;
	return false;
}

/*
 * Returns false if the page has no entry of its own. If the new key forbids what the old one
 * allowed, that holds only after flush_tlb_all(). A CPU with a stricter key in its TLB merely
 * faults once.
 */
bool kd_rekey(ulong address, u32 key)
{
	u32 previous = kd_open_tables();
	bool is_done = set_key(address, key);

	/* Pages that the image has freed can still be mapped there. */
	if (is_done && in_direct_map(address) &&
	    within(image_address(address), _stext, (void *)(((ulong)_end - 1) | (PMD_SIZE - 1))))
		set_key(image_address(address), key);
	kofferdam_close(previous);
	kd_filter_follow(address, 1);
	return is_done;
}
