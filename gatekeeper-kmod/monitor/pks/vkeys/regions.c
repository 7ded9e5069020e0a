// SPDX-License-Identifier: GPL-2.0
/*
 * For each shared key, the set of 2 MiB regions in which a fault has given it to a page. Eviction
 * scans only those regions. A set is resized only while no compartment can use its key, so it needs
 * no lock.
 */
#include "kernel/sleepers.h"
#include "pks/pages.h"
#include "pks/vkeys/vkeys.h"

#define FIRST_BITS 9

/* A hash table of the regions' start addresses, kept at most half full. It has the core's key. */
static struct regions {
	ulong *starts;
	u32 bits, count;
} sets[KD_KEY_EVICTED] __core_writes;

static ulong size_of(u32 bits)
{
	return sizeof(ulong) << bits;
}

/* These two need kd_lock, and that no page has a shared key. */
int kd_regions_start(void)
{
	for_each_shared_key(key) {
		sets[key] = (struct regions){ kd_core_memory(size_of(FIRST_BITS)), FIRST_BITS, 0 };
		if (!sets[key].starts)
			return -ENOMEM;
	}
	return 0;
}

void kd_regions_dissolve(void)
{
	for_each_shared_key(key) {
		vfree(sets[key].starts);
		sets[key].starts = NULL;
	}
}

bool kd_regions_are_full(u32 key)
{
	return READ_ONCE(sets[key].count) >= 1u << (sets[key].bits - 1);
}

/* Call before a page gets a shared key. Returns false if the set is full. Interrupts off. */
bool kd_regions_add(u32 key, ulong address)
{
	struct regions *set = &sets[key];
	ulong start = address & -PMD_SIZE, size = 1UL << set->bits;
	ulong at = hash_address(address / PMD_SIZE, set->bits);

	for (ulong left = size; left; left--, at = (at + 1) % size) {
		ulong found = READ_ONCE(set->starts[at]);

		if (!found && kd_regions_are_full(key))
			return false;
		if (!found && __atomic_compare_exchange_n(&set->starts[at], &found, start, false,
							  __ATOMIC_RELAXED, __ATOMIC_RELAXED))
			return atomic_add(set->count, 1);
		if (found == start)
			return true;
	}
	return false;
}

static bool evict(u32 key)
{
	bool found = false;

	kd_for_each(start, sets[key].starts, sets[key].starts + (1UL << sets[key].bits))
		if (*start)
			found |= kd_retag_evicted(*start, *start + PMD_SIZE, key);
	return found;
}

static void empty(u32 key)
{
	struct regions *set = &sets[key];
	ulong *larger = kd_regions_are_full(key) ? kd_core_memory(size_of(set->bits + 2)) : NULL;

	if (larger) {
		kd_core_memory_free(set->starts, size_of(set->bits));
		*set = (struct regions){ larger, set->bits + 2, 0 };
	} else {
		memset(set->starts, 0, size_of(set->bits));
		set->count = 0;
	}
}

/* Remove these keys from all pages and TLBs. Faults must have stopped handing them out. Sleeps. */
void kd_regions_evict(u32 keys)
{
	for (bool found = true; found;) {
		/* The kernel may have read an entry that it is about to write back. */
		if (kd_has_sleepers())
			synchronize_rcu();
		found = false;
		for_each_shared_key(key)
			found |= keys >> key & 1 && evict(key);
	}
	flush_tlb_all();
	for_each_shared_key(key)
		if (keys >> key & 1)
			empty(key);
}
