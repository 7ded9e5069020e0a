// SPDX-License-Identifier: GPL-2.0
/* The slots in which page tables are watched; see watch.h. Any context. */
#include "pks/cpu.h"
#include "pks/watch.h"

/* A slot holds a table's address with these bits. FREED alone means that the table is gone. */
#define MARK 0x07UL
#define TWO_PAGES 0x08UL
#define CLAIMED 0x10UL
#define FREED 0x20UL

u64 kd_watch_slots __core_writes __attribute__((aligned(64)));
static ulong slots[KD_WATCH_SLOTS] __core_writes __attribute__((aligned(64)));

static ulong pack(struct kd_watch watch)
{
	return watch.table ? (ulong)watch.table | watch.mark | (watch.pages > 1 ? TWO_PAGES : 0)
			   : FREED;
}

static inline __attribute__((always_inline)) struct kd_watch unpack(ulong word)
{
	return (struct kd_watch){ (u64 *)(word & PAGE_MASK), word & MARK,
				  word & TWO_PAGES ? 2 : 1 };
}

/* The table may have been freed already, unless the caller finds it still linked after this. */
void kd_watch_set(u32 slot, struct kd_watch watch)
{
	__atomic_store_n(&slots[slot], pack(watch), __ATOMIC_SEQ_CST);
}

/* Return a slot that watches nothing to its unused state. */
void kd_watch_clear(u32 slot)
{
	store_release(slots[slot], 0);
}

/* Has the slot been given a table since it was cleared, even one that is gone? */
bool kd_watch_is_set(u32 slot)
{
	return load_acquire(slots[slot]);
}

/* The table may be freed at any moment, so only its address is of use. Needs no %gs. */
WITHOUT_GS struct kd_watch kd_watch_peek(u32 slot)
{
	return unpack(load_acquire(slots[slot]));
}

/* Update a slot as soon as it is unclaimed. Returns false if it no longer watches `address`. */
static bool change(u32 slot, ulong address, ulong kept, ulong added, ulong *was)
{
	while (address && ((*was = load_acquire(slots[slot])) & PAGE_MASK) == address) {
		if (!(*was & CLAIMED) &&
		    __atomic_compare_exchange_n(&slots[slot], was, (*was & kept) | added, false,
						__ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
			return true;
		asm volatile("pause");
	}
	return false;
}

/*
 * Keep a slot's table from being freed. Interrupts off until kd_watch_release(). If the table is
 * gone, the result has NULL, and needs no release.
 */
struct kd_watch kd_watch_claim(u32 slot)
{
	ulong address = READ_ONCE(slots[slot]) & PAGE_MASK, was;

	return unpack(change(slot, address, ~0UL, CLAIMED, &was) ? was : 0);
}

/* End a claim, and store `watch` in the slot. It may have another mark, or no table. */
void kd_watch_release(u32 slot, struct kd_watch watch)
{
	store_release(slots[slot], pack(watch));
}

void kd_watch_end(ulong address)
{
	ulong was;

	for (u64 left = READ_ONCE(kd_watch_slots); left; left &= left - 1)
		change(__builtin_ctzl(left), address, 0, FREED, &was);
}

/* Returns the slot that watches this unkeyed table, or 0. Any context, and needs no %gs. */
WITHOUT_GS u32 kd_unkeyed_table_slot(const u64 *table)
{
	for (u64 left = load_acquire(kd_watch_slots) & KD_UNKEYED_SLOTS; left; left &= left - 1) {
		struct kd_watch watch = kd_watch_peek(__builtin_ctzl(left));

		if (watch.table && (ulong)table - (ulong)watch.table < watch.pages * PAGE_SIZE)
			return __builtin_ctzl(left);
	}
	return 0;
}

/*
 * An entry is about to point to `table`. If that is an unkeyed table, record the level to mark it
 * with when it is keyed, and return true. If not, the refill thread has finished with it. Any
 * context but NMI.
 */
bool kd_unkeyed_table_link(const u64 *table, u32 level)
{
	u32 slot = kd_unkeyed_table_slot(table);
	struct kd_watch watch;
	ulong flags;

	if (!slot)
		return false;
	flags = irq_save();
	watch = kd_watch_claim(slot);
	if (watch.table == table && watch.mark == KD_LOOSE)
		watch.mark = level;
	if (watch.table)
		kd_watch_release(slot, watch);
	irq_restore(flags);
	return watch.table == table && watch.mark == level;
}
