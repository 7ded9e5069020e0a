// SPDX-License-Identifier: GPL-2.0
/*
 * Lend keys to tenants. A tenant's pages start with the parking key, which no compartment may
 * write, and the monitor carries out its own writes to them. After a few it is lent a free key, and
 * each page gets that as it faults. Both only add rights, so they need no other CPU and are safe in
 * any context. Taking a key back needs them all, so the lender thread does that, ahead of need.
 */
#include "kernel/wakers.h"
#include "tables/sgt.h"
#include "pks/cpu.h"
#include "pks/pages.h"
#include "pks/vkeys/vkeys.h"

/* A module's init makes a few writes, and is not worth a key. */
#define WRITES_FOR_A_KEY 16
#define PERIOD_MILLISECONDS 40
/* A key goes from a tenant that is in use only to one that writes so many times as often. */
#define ADVANTAGE 16
#define MOST_USES 0xff
/* Past its first writes, a tenant's demand is counted from one write in 1 << SAMPLE_BITS. */
#define SAMPLE_BITS 5

struct kd_vkey kofferdam_vkeys[KD_OWNERS] __core_writes;

/* Who has each key, until its last page has lost it. */
static u16 residents[KD_KEY_EVICTED] __core_writes;
/* Writes that have been carried out since the lender last looked. */
static u32 demands[KD_OWNERS] __core_writes;
static bool is_wanted __core_writes;
static ulong loans __core_writes;

/* While nothing has a key. */
void kd_vkeys_reset(void)
{
	kd_for_each(vkey, kofferdam_vkeys, kofferdam_vkeys + KD_OWNERS)
		WRITE_ONCE(vkey->pkrs, KD_RIGHTS_EVICTED);
	memset(residents, 0, sizeof(residents));
	memset(demands, 0, sizeof(demands));
	loans = is_wanted = 0;
	kd_for_each_possible_cpu(cpu)
		kd_cpu(cpu)->evicted_writes = 0;
}

void kd_vkeys_init(void)
{
	kd_for_each(compartment, kd_sgt.compartments, kd_sgt.compartments_end)
		kofferdam_vkeys[compartment->key].compartment = compartment - kd_sgt.compartments;
	kd_vkeys_reset();
}

/* The one that it has been lent, or the parking key. */
u32 kd_vkey_key(u32 vkey)
{
	u32 lent = READ_ONCE(kofferdam_vkeys[vkey].pkrs) ^ KD_RIGHTS_EVICTED;

	return lent ? __builtin_ctz(lent) / 2 : KD_KEY_EVICTED;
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

static void lend(u32 vkey)
{
	for_each_shared_key(key) {
		u32 parked = KD_RIGHTS_EVICTED;
		u16 nobody = 0;

		if (READ_ONCE(residents[key]) ||
		    !__atomic_compare_exchange_n(&residents[key], &nobody, vkey, false,
						 __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
			continue;
		WRITE_ONCE(kofferdam_vkeys[vkey].uses, 1);
		/* Another CPU may have lent it one meanwhile. */
		if (__atomic_compare_exchange_n(&kofferdam_vkeys[vkey].pkrs, &parked,
						parked & ~KD_WRITE_DISABLE(key), false,
						__ATOMIC_RELEASE, __ATOMIC_RELAXED))
			atomic_add(loans, 1);
		else
			store_release(residents[key], 0);
		break;
	}
	if (!has_free_key())
		ask_key_thread();
}

/*
 * Count a write that finds its tenant without a key, and return the demand. All CPUs together
 * change that at most about 150 times in a period, since more than the limit decides nothing.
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

static bool give_key(ulong address, u32 from, u32 lent)
{
	if (kd_regions_add(lent, address))
		return kd_retag_lazily(address, from, lent);
	ask_key_thread();
	return false;
}

/*
 * A tenant has faulted on a page of its own, which has this key. Returns whether the write will now
 * succeed; the fault's handler looks its PKRS up again on the way out. Interrupts off.
 */
bool kd_vkey_gets_page(u32 vkey, ulong address, u32 key)
{
	u32 lent;

	if (kd_vkey_key(vkey) == KD_KEY_EVICTED && add_demand(vkey) >= WRITES_FOR_A_KEY)
		lend(vkey);
	lent = kd_vkey_key(vkey);
	if (lent != KD_KEY_EVICTED && (key == lent || give_key(address, key, lent)))
		return true;
	kd_count(evicted_writes);
	return false;
}

/* The rest is the lender's. Returns a bit for each key that is to be taken back. */
static u32 choose(void)
{
	u32 idle = 0, full = 0, least = MOST_USES, weakest = 0, demand = 0;

	for_each_shared_key(key) {
		u32 vkey = READ_ONCE(residents[key]), uses = READ_ONCE(kofferdam_vkeys[vkey].uses);

		/* It is free, or is being lent just now. */
		if (!vkey || kd_vkey_key(vkey) != key)
			continue;
		idle |= !uses << key;
		/* Its tenant borrows again, and finds more room for its regions. */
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

static void take_back(u32 keys)
{
	for_each_shared_key(key)
		if (keys >> key & 1)
			WRITE_ONCE(kofferdam_vkeys[residents[key]].pkrs, KD_RIGHTS_EVICTED);
	/* Each CPU looks its PKRS up after an interrupt, and no fault gives a page these keys now.
	 */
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

/* It watches for a period to see who is idle. Returns in how many jiffies it is due again, or 0. */
long kd_vkeys_work(void)
{
	static struct kd_timer period __core_writes;
	u32 keys;

	if (kd_timer_ends(&period)) {
		WRITE_ONCE(is_wanted, false);
		if ((keys = choose()))
			take_back(keys);
	}
	if (!period.due && READ_ONCE(is_wanted)) {
		begin_period();
		kd_timer_start(&period, PERIOD_MILLISECONDS);
	}
	return kd_timer_left(&period);
}

void kd_vkeys_status(struct kd_status *status)
{
	status->key_loans = READ_ONCE(loans);
	kd_for_each_possible_cpu(cpu)
		status->evicted_writes += READ_ONCE(kd_cpu(cpu)->evicted_writes);
}
