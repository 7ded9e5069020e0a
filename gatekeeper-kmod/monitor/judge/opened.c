// SPDX-License-Identifier: GPL-2.0
/*
 * Open the pages that hot doubtful sites fault on, so that they stop faulting; see KD_OPENED. A
 * page of data becomes writable, unless something closed lies on it. A page of code becomes
 * readable. An opened page is open to all, so none is opened under a policy that refuses doubtful
 * accesses.
 */
#include "pks/filter.h"
#include "pks/vkeys/vkeys.h"
#include "state/state.h"
#include "judge/judge.h"

static bool may_open;
/* Pages opened since all were last closed. Some may have been freed since. */
static ulong data_pages __core_writes, code_pages __core_writes;

/* The last page-table entry for an address, and the bytes that it maps. Interrupts off. */
static u64 *last_entry(ulong address, ulong *size)
{
	u64 *table = init_top_pgt;

	for (u32 shift = kd_top_shift;; shift -= LEVEL_BITS) {
		u64 *slot = &table[address >> shift & (LEVEL_ENTRIES - 1)],
		    entry = READ_ONCE(*slot);

		*size = 1UL << shift;
		if (shift == PAGE_SHIFT || (entry & (PTE_PRESENT | PTE_LARGE)) != PTE_PRESENT)
			return slot;
		table = kd_pgtable_of(entry);
	}
}

/*
 * Open a page, from the fault handler. Returns whether the access will now succeed. This only adds
 * rights, so no TLB is flushed: a CPU that has cached the old key faults once more.
 */
bool kd_page_open(ulong address, u32 owner)
{
	bool is_code = owner == KD_KEY_CODE;
	ulong size;
	u64 *slot = last_entry(address, &size), was = READ_ONCE(*slot);
	/* Every compartment can read what has the monitor's key, and none can write it. */
	u64 key = is_code ? KD_KEY_MONITOR : KD_KEY_HEAP;
	u64 record = KD_OPENED | (u64)kd_mapped_key(owner) << KD_MARK_SHIFT;

	/* kd_opened_review() waits for fault handlers with an IPI, which an NMI does not delay. */
	if (!READ_ONCE(may_open) || preempt_count() & PREEMPT_NMI || !(was & PTE_PRESENT) ||
	    was & KD_OPENED || kd_mark_of(was) || kd_owner_of(was) != owner)
		return false;
	if (!is_code && kd_room_before_closed(address & -size, owner, size) < size)
		return false;
	if (!kd_swap_our_bits(slot, &was, key << PTE_KEY_SHIFT | record))
		return false;
	atomic_add(*(is_code ? &code_pages : &data_pages), size / PAGE_SIZE);
	return true;
}

/* Give each opened page its key again. Returns whether there was any. */
static bool close_all(void)
{
	bool found = false;

	for (ulong address = page_offset_base, size; address; address = (address & -size) + size) {
		ulong flags = irq_save();
		u64 *slot = last_entry(address, &size), was = READ_ONCE(*slot);

		if (was & KD_OPENED && was & PTE_PRESENT) {
			kd_swap_our_bits(slot, &was, (u64)kd_owners_key_of(was) << PTE_KEY_SHIFT);
			kd_filter_follow(address & -size, size);
			found = true;
		}
		irq_restore(flags);
		kd_yield();
	}
	return found;
}

static bool refuses_any(const struct kd_policy *policy)
{
	kd_for_each(settings, policy->compartments, policy->compartments_end)
		if (settings->refuses_doubtful)
			return true;
	return policy->header->preamble.outside_refuses_doubtful;
}

/* Close all pages if the coming rules, or NULL, forbid opening. Needs kd_lock, and sleeps. */
void kd_opened_review(const struct kd_rules *rules)
{
	/* The checks of sealed page tables accept only the keys that the monitor first gave. */
	bool allows = !KD_SEALS_TABLES && rules && rules->keys && !refuses_any(rules->policy);

	if (allows == may_open)
		return;
	kd_set(may_open, allows);
	if (allows)
		return;
	/* Faults are handled with interrupts off, so after this IPI no fault opens a page. */
	kick_all_cpus_sync();
	/* Repeat: a large page split meanwhile copies its bits to entries already visited. */
	while (kd_keyed && (data_pages || code_pages) && close_all())
		flush_tlb_all();
	data_pages = code_pages = 0;
}

void kd_opened_status(struct kd_status *status)
{
	status->opened_data_pages = READ_ONCE(data_pages);
	status->opened_code_pages = READ_ONCE(code_pages);
}
