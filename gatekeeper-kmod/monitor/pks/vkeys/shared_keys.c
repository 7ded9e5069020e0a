// SPDX-License-Identifier: GPL-2.0
/*
 * Assign the shared hardware keys to virtual keys. The pages of a virtual key start with
 * KD_KEY_EVICTED, which no compartment may write, so the monitor emulates or single-steps their
 * owner's writes. After a few writes the owner gets a free shared key, and each page gets that key
 * as it faults. Both steps only add rights, so they need no other CPU and are safe in any context.
 * Eviction needs all CPUs, so the key thread does it ahead of need.
 */
#include "kernel/wakers.h"
#include "tables/sgt.h"
#include "pks/cpu.h"
#include "pks/pages.h"
#include "pks/vkeys/vkeys.h"

/* A module's init makes a few writes, and is not worth a key. */
#define WRITES_FOR_A_KEY 16
#define PERIOD_MILLISECONDS 40
/* An active compartment loses its key only to one that writes this many times as often. */
#define ADVANTAGE 16
#define MOST_USES 0xff
/* Beyond WRITES_FOR_A_KEY, demand is sampled from one write in 1 << SAMPLE_BITS. */
#define SAMPLE_BITS 5

struct kd_vkey kofferdam_vkeys[KD_OWNERS] __core_writes;

/* The virtual key that holds each shared key, until its last page has lost that key; or 0. */
static u16 residents[KD_KEY_EVICTED] __core_writes;
/* For each virtual key, its writes while evicted since the key thread's period began. */
static u32 demands[KD_OWNERS] __core_writes;
static bool is_wanted __core_writes;
static ulong assignments __core_writes;

/* Only while no page has a key. */
void kd_vkeys_reset(void)
{
	kd_for_each(vkey, kofferdam_vkeys, kofferdam_vkeys + KD_OWNERS)
		WRITE_ONCE(vkey->pkrs, KD_RIGHTS_EVICTED);
	memset(residents, 0, sizeof(residents));
	memset(demands, 0, sizeof(demands));
	assignments = is_wanted = 0;
	kd_for_each_possible_cpu(cpu)
		kd_cpu(cpu)->evicted_writes = 0;
}

void kd_vkeys_init(void)
{
	kd_for_each(compartment, kd_sgt.compartments, kd_sgt.compartments_end)
		kofferdam_vkeys[compartment->key].compartment = compartment - kd_sgt.compartments;
	kd_vkeys_reset();
}

/* The shared key that a virtual key holds now, or KD_KEY_EVICTED. */
u32 kd_vkey_key(u32 vkey)
{
	u32 shared = READ_ONCE(kofferdam_vkeys[vkey].pkrs) ^ KD_RIGHTS_EVICTED;

	return shared ? __builtin_ctz(shared) / 2 : KD_KEY_EVICTED;
}

static bool has_free_key(void)
{
	for_each_shared_key(key)
		if (!READ_ONCE(residents[key]))
			return true;
	return false;
}

static void ask_key_thread(void)
{
	if (!READ_ONCE(is_wanted) && !__atomic_exchange_n(&is_wanted, true, __ATOMIC_RELAXED))
		kd_key_thread_wake();
}

static void assign_key(u32 vkey)
{
	for_each_shared_key(key) {
		u32 evicted = KD_RIGHTS_EVICTED;
		u16 nobody = 0;

		if (READ_ONCE(residents[key]) ||
		    !__atomic_compare_exchange_n(&residents[key], &nobody, vkey, false,
						 __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
			continue;
		WRITE_ONCE(kofferdam_vkeys[vkey].uses, 1);
		/* Another CPU may have assigned a key to `vkey` meanwhile. */
		if (__atomic_compare_exchange_n(&kofferdam_vkeys[vkey].pkrs, &evicted,
						evicted & ~KD_WRITE_DISABLE(key), false,
						__ATOMIC_RELEASE, __ATOMIC_RELAXED))
			atomic_add(assignments, 1);
		else
			store_release(residents[key], 0);
		break;
	}
	if (!has_free_key())
		ask_key_thread();
}

/*
 * Count a write by an evicted virtual key, and return its demand. All CPUs together update the
 * count at most about 150 times in a period, since a count above the limit decides nothing.
 */
static u32 add_demand(u32 vkey)
{
	u32 demand = READ_ONCE(demands[vkey]);

	if (demand < WRITES_FOR_A_KEY)
		return atomic_add(demands[vkey], 1);
	if (demand > ADVANTAGE * MOST_USES ||
	    hash_address(kd_this_cpu->evicted_writes, SAMPLE_BITS))
		return demand;
	return atomic_add(demands[vkey], 1 << SAMPLE_BITS);
}

static bool give_key(ulong address, u32 from, u32 shared)
{
	if (kd_regions_add(shared, address))
		return kd_retag_lazily(address, from, shared);
	ask_key_thread();
	return false;
}

/*
 * The compartment of `vkey` has faulted on its own page, which has `key`. Returns whether a retry
 * will succeed; the fault handler looks PKRS up again on the way out. Interrupts off.
 */
bool kd_vkey_gets_page(u32 vkey, ulong address, u32 key)
{
	u32 shared;

	if (kd_vkey_key(vkey) == KD_KEY_EVICTED && add_demand(vkey) >= WRITES_FOR_A_KEY)
		assign_key(vkey);
	shared = kd_vkey_key(vkey);
	if (shared != KD_KEY_EVICTED && (key == shared || give_key(address, key, shared)))
		return true;
	kd_count(evicted_writes);
	return false;
}

/* In the key thread, as is all down to kd_vkeys_work(). Returns a mask of the keys to evict. */
static u32 choose_victims(void)
{
	u32 idle = 0, full = 0, least = MOST_USES, weakest = 0, demand = 0;

	for_each_shared_key(key) {
		u32 vkey = READ_ONCE(residents[key]), uses = READ_ONCE(kofferdam_vkeys[vkey].uses);

		/* The key is free, or is being assigned just now. */
		if (!vkey || kd_vkey_key(vkey) != key)
			continue;
		idle |= !uses << key;
		/* Eviction enlarges a full set of regions; the owner then gets a key again. */
		full |= kd_regions_are_full(key) << key;
		if (uses <= least) {
			least = uses;
			weakest = 1 << key;
		}
	}
	for (u32 vkey = KD_KEYS; vkey < KD_OWNERS; vkey++)
		if (kd_vkey_key(vkey) == KD_KEY_EVICTED && READ_ONCE(demands[vkey]) > demand)
			demand = READ_ONCE(demands[vkey]);
	return full | (idle ?: demand > ADVANTAGE * least ? weakest : 0);
}

static void evict(u32 keys)
{
	for_each_shared_key(key)
		if (keys >> key & 1)
			WRITE_ONCE(kofferdam_vkeys[residents[key]].pkrs, KD_RIGHTS_EVICTED);
	/* Each CPU reloads PKRS after an interrupt, and no fault hands out these keys any more. */
	kick_all_cpus_sync();
	kd_regions_evict(keys);
	for_each_shared_key(key)
		if (keys >> key & 1)
			store_release(residents[key], 0);
}

static void begin_period(void)
{
	for (u32 vkey = KD_KEYS; vkey < KD_OWNERS; vkey++) {
		WRITE_ONCE(kofferdam_vkeys[vkey].uses, 0);
		WRITE_ONCE(demands[vkey], 0);
	}
}

/* Watch for a period, then evict the idle. Returns the jiffies until the next call, or 0. */
long kd_vkeys_work(void)
{
	static struct kd_timer period __core_writes;
	u32 keys;

	if (kd_timer_ends(&period)) {
		WRITE_ONCE(is_wanted, false);
		if ((keys = choose_victims()))
			evict(keys);
	}
	if (!period.due && READ_ONCE(is_wanted)) {
		begin_period();
		kd_timer_start(&period, PERIOD_MILLISECONDS);
	}
	return kd_timer_left(&period);
}

void kd_vkeys_status(struct kd_status *status)
{
	status->key_loans = READ_ONCE(assignments);
	kd_for_each_possible_cpu(cpu)
		status->evicted_writes += READ_ONCE(kd_cpu(cpu)->evicted_writes);
}
