// SPDX-License-Identifier: GPL-2.0
/*
 * An unkeyed table is one that the kernel got without a key, because the pool was empty and the
 * caller could not wait for a key change. The refill thread keys each one a moment later. Only when
 * more are waiting than there are watch slots does the patch thread look for them by a walk.
 */
#include "kernel/wakers.h"
#include "pks/cpu.h"
#include "pks/watch.h"
#include "pgtable/pgtable.h"

#define RETRY_MILLISECONDS 500
#define AGAIN_MILLISECONDS 5000

/* The number of requests for a walk, and how many of them the last successful walk covered. */
static ulong requested __core_writes, served __core_writes;

/* Any context. The heaps are on. */
void kd_unkeyed_tables_request_walk(void)
{
	atomic_add(requested, 1);
	kd_patch_thread_wake();
}

/* Any context. The heaps are on, and the table is still the caller's alone. */
void kd_unkeyed_table_add(u64 *table, u32 order, enum kd_mark mark)
{
	for (u64 used = READ_ONCE(kd_watch_slots), free; (free = ~used & KD_UNKEYED_SLOTS);) {
		if (__atomic_compare_exchange_n(&kd_watch_slots, &used, used | (free & -free),
						false, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED)) {
			kd_watch_set(__builtin_ctzl(free),
				     (struct kd_watch){ table, mark, 1 << order });
			kd_refill_wake();
			return;
		}
	}
	kd_unkeyed_tables_request_walk();
}

/* Might there be unkeyed tables that no slot watches? Any context, and needs no %gs. */
WITHOUT_GS bool kd_unkeyed_tables_are_lost(void)
{
	return load_acquire(served) != READ_ONCE(requested);
}

static void free_slot(u32 slot)
{
	kd_watch_clear(slot);
	__atomic_fetch_and(&kd_watch_slots, ~(1UL << slot), __ATOMIC_RELEASE);
}

static long retry_if(bool has_failed)
{
	struct kd_timer retry = {};

	if (has_failed)
		kd_timer_start(&retry, RETRY_MILLISECONDS);
	return kd_timer_left(&retry);
}

/* In the refill thread. Returns the jiffies until the next call, or 0. */
long kd_unkeyed_tables_key(void)
{
	u64 waiting = READ_ONCE(kd_watch_slots) & KD_UNKEYED_SLOTS;
	bool has_failed = false;

	for (u64 left = waiting; left; left &= left - 1) {
		u32 slot = __builtin_ctzl(left);

		/* kd_unkeyed_table_add() has yet to fill the slot, and wakes us after that. */
		if (!kd_watch_is_set(slot))
			continue;
		if (kd_pgtable_key_watched(slot, true))
			free_slot(slot);
		else
			has_failed = true;
	}
	if (waiting)
		flush_tlb_all();
	return retry_if(has_failed);
}

/* In the patch thread. Returns the jiffies until the next call, or 0. */
long kd_unkeyed_tables_walk(void)
{
	static struct kd_timer again __core_writes;
	ulong requests = READ_ONCE(requested);
	bool is_new = requests != served;

	if (!is_new && !kd_timer_ends(&again))
		return kd_timer_left(&again);
	/* Wait for tasks that were preempted before linking an unkeyed table. */
	synchronize_rcu_tasks();
	if (kd_pgtables_adopt()) {
		kd_timer_start(&again, RETRY_MILLISECONDS);
		return kd_timer_left(&again);
	}
	store_release(served, requests);
	/*
	 * Walk again later: a task may sleep before linking one, as in a fault that waits for a
	 * disk.
	 */
	if (is_new)
		kd_timer_start(&again, AGAIN_MILLISECONDS);
	return kd_timer_left(&again);
}

/* Call once the heaps are off. */
void kd_unkeyed_tables_forget(void)
{
	for (u32 slot = KD_WALK_SLOTS; slot < KD_WATCH_SLOTS; slot++)
		free_slot(slot);
	served = requested;
}
