// SPDX-License-Identifier: GPL-2.0
/*
 * Reference caches. Each open file holds a reference to a cred, and changing the sealed count would
 * cost two writes of PKRS. So references are taken in advance, and entry.S hands them out and takes
 * them back. They are real references, so code that is unaware of the caches stays correct.
 */
#include "kernel/wakers.h"
#include "pks/pages.h"
#include "creds/creds.h"

#define BATCH 32
/* How long a reference cache can keep a cred from being freed. */
#define MILLISECONDS 1000

#define FEWEST_REF_CACHES 512UL
#define REF_CACHES_PER_CPU 64

struct kd_ref_cache {
	ulong word;
} __attribute__((aligned(1 << KD_REF_CACHE_SHIFT)));

static struct kd_ref_cache few_ref_caches[FEWEST_REF_CACHES] __core_writes;
/* entry.S reads the mask first, and may be preempted before it reads the table. */
struct kd_ref_cache *kd_ref_caches = few_ref_caches;
u32 kd_ref_cache_mask = sizeof(few_ref_caches) - sizeof(struct kd_ref_cache);

extern u32 __num_online_cpus;
void __put_cred(union cred *cred);

static bool any_in_use __core_writes;

static ulong *ref_cache_of(const union cred *cred)
{
	u32 usage = (ulong)cred + OFFSET__cred__usage;
	u32 offset = usage * KD_REF_CACHE_FACTOR >> KD_REF_CACHE_HASH_SHIFT &
		     load_acquire(kd_ref_cache_mask);

	return (void *)READ_ONCE(kd_ref_caches) + offset;
}

/* Size the table by CPUs, so that running tasks' creds seldom collide. All caches are empty. */
void kd_ref_caches_start(void)
{
	ulong count = FEWEST_REF_CACHES;
	struct kd_ref_cache *table;

	while (count < 1UL << KD_REF_CACHE_MOST_BITS &&
	       count < REF_CACHES_PER_CPU * __num_online_cpus)
		count *= 2;
	if (count == FEWEST_REF_CACHES || !(table = kd_core_memory(count * sizeof(*table))))
		return;
	kd_set(kd_ref_caches, table);
	kd_set(kd_ref_cache_mask, (count - 1) * sizeof(*table));
}

static void await_readers(void)
{
	synchronize_rcu_tasks();
	/* For interrupts on idle CPUs. */
	synchronize_rcu();
}

/* Go back to the static table. All caches are empty, and no page has a key. */
void kd_ref_caches_dissolve(void)
{
	struct kd_ref_cache *table = kd_ref_caches;

	if (table == few_ref_caches)
		return;
	WRITE_ONCE(kd_ref_cache_mask, sizeof(few_ref_caches) - sizeof(*table));
	await_readers();
	WRITE_ONCE(kd_ref_caches, few_ref_caches);
	await_readers();
	vfree(table);
}

static bool is_of(ulong word, union cred *cred)
{
	return word && (word & ~KD_REF_CACHE_MOST) == (ulong)kd_usage_of(cred);
}

bool kd_is_ref_cached(union cred *cred)
{
	return is_of(READ_ONCE(*ref_cache_of(cred)), cred);
}

/* Interrupts off, sealed key open. The caller has a reference, so the count never drops to 0. */
void kd_ref_cache_fill(union cred *cred)
{
	ulong *ref_cache = ref_cache_of(cred), old = READ_ONCE(*ref_cache);
	kd_usage *usage = kd_usage_of(cred);

	/* A cred with non_rcu set lives for a single system call. */
	if ((ulong)usage & KD_REF_CACHE_MOST || cred->non_rcu || (old && !is_of(old, cred)))
		return;
	atomic_add(*usage, BATCH);
	if (__atomic_compare_exchange_n(ref_cache, &old, (ulong)usage | BATCH, false,
					__ATOMIC_SEQ_CST, __ATOMIC_RELAXED))
		atomic_add(*usage, -(old & KD_REF_CACHE_MOST));
	else
		atomic_add(*usage, -BATCH);
	if (!READ_ONCE(any_in_use)) {
		WRITE_ONCE(any_in_use, true);
		kd_refill_wake();
	}
}

/* Drop a cache's references. The core can write the caches, so `word` is validated first. */
static void release(ulong word)
{
	union cred *cred = (void *)(word & ~KD_REF_CACHE_MOST) - OFFSET__cred__usage;
	struct kd_held held;
	bool is_last;

	if (!word || kd_cred_at((ulong)cred) != cred)
		return;
	held = kd_creds_enter();
	is_last = !atomic_add(*(kd_usage *)kd_usage_of(cred), -(word & KD_REF_CACHE_MOST));
	kd_leave(held);
	if (is_last)
		__put_cred(cred);
}

/* Drop the cached references to a cred that a task is about to give up. */
void kd_ref_cache_empty(union cred *cred)
{
	ulong *ref_cache = ref_cache_of(cred), old = READ_ONCE(*ref_cache);

	while (is_of(old, cred))
		if (__atomic_compare_exchange_n(ref_cache, &old, 0, false, __ATOMIC_SEQ_CST,
						__ATOMIC_RELAXED))
			return release(old);
}

void kd_ref_caches_empty(void)
{
	__atomic_store_n(&any_in_use, false, __ATOMIC_SEQ_CST);
	kd_for_each(ref_cache, kd_ref_caches,
		    kd_ref_caches + (kd_ref_cache_mask >> KD_REF_CACHE_SHIFT) + 1)
		if (READ_ONCE(ref_cache->word))
			release(__atomic_exchange_n(&ref_cache->word, 0, __ATOMIC_SEQ_CST));
}

/* Runs in the refill thread. Returns the jiffies until it is due again, or 0. */
long kd_ref_caches_work(void)
{
	static struct kd_timer timer __core_writes;

	if (kd_timer_ends(&timer))
		kd_ref_caches_empty();
	if (!timer.due && READ_ONCE(any_in_use))
		kd_timer_start(&timer, MILLISECONDS);
	return kd_timer_left(&timer);
}
