// SPDX-License-Identifier: GPL-2.0
/*
 * Sealed variables: those of vmlinux that only named functions may write. Their pages have the
 * sealed key, so writes to neighbouring variables fault too, and are emulated here.
 */
#include "x86/stores.h"
#include "pks/cpu.h"
#include "pks/pages.h"
#include "pks/strict/level.h"
#include "unwind/walk.h"
#include "judge/access.h"
#include "judge/judge.h"

/* No kernel instruction writes more of a variable at once, except with vector registers. */
#define WIDEST_STORE 64

static bool overlaps(const struct kd_seal *seal, ulong offset, ulong size)
{
	return offset < (ulong)seal->offset + seal->size && seal->offset < offset + size;
}

static bool is_sealed(const struct kd_policy *policy, ulong offset, ulong size)
{
	kd_for_each(seal, policy->seals, policy->seals_end)
		if (overlaps(seal, offset, size))
			return true;
	return false;
}

/* Give the sealed key to exactly the pages that the rules in force seal. Needs kd_lock. */
int kd_seals_follow(void)
{
	const struct kd_policy *policy = kd_rules->policy;
	ulong failures = kd_key_failures;

	kd_for_each(seal, policy->seals, policy->seals_end) {
		ulong start = (ulong)_stext + seal->offset;

		kd_pages_key_data(start, start + seal->size, KD_KEY_SEALED);
	}
#define UNSEAL(start, end)                                                                    \
	for (ulong page = (ulong)(start) & PAGE_MASK; page < (ulong)(end); page += PAGE_SIZE) \
		if (kd_key_at(page) == KD_KEY_SEALED && !kd_is_table(page) &&                 \
		    !is_sealed(policy, page - (ulong)_stext, PAGE_SIZE))                      \
			kd_pages_key_data(page, page + PAGE_SIZE, KD_KEY_CORE);
	KD_CORE_DATA(UNSEAL)
	return kd_key_failures == failures ? 0 : -ENOMEM;
}

/* An address's offset from _stext, in any mapping. From here on, code runs in the fault handler. */
static ulong offset_of(ulong address)
{
	return image_address(kd_direct_address(address)) - (ulong)_stext;
}

/* Emulate the core's write beside a sealed variable, if the instruction is a common store. */
bool kd_seals_pass(struct pt_regs *regs, ulong address)
{
	const struct kd_rules *rules = load_acquire(kd_rules);
	struct kd_faulted faulted;
	struct kd_store *store = &faulted.store;
	u32 previous;
	bool is_done;

	/* Code that has set the trap flag expects a debug exception, which emulation would lose. */
	if (!rules || regs->flags & X86_EFLAGS_TF)
		return false;
	previous = kd_open(KD_RIGHTS_HANDLER);
	is_done = previous && kd_store_decode(regs, &faulted) && store->address == address &&
		  address % PAGE_SIZE + kd_store_size(store) <= PAGE_SIZE &&
		  !is_sealed(rules->policy, offset_of(address), kd_store_size(store));
	if (is_done) {
		kd_store_run(store);
		kd_store_retire(regs, &faulted);
		kd_count(neighbour_writes);
	}
	kofferdam_close(previous);
	return is_done;
}

/* Does the write hit a sealed variable, and come from none of its listed writers? */
bool kd_seals_refuse(struct kd_violation *violation, u64 cur_domain)
{
	const struct kd_rules *rules = load_acquire(kd_rules);
	ulong offset = offset_of(violation->address), size;
	bool is_neighbour = true;

	if (rules && is_sealed(rules->policy, offset, WIDEST_STORE)) {
		size = violation->size ?: kd_access_size(violation) ?: sizeof(u64);
		kd_for_each(seal, rules->policy->seals, rules->policy->seals_end) {
			const struct kd_writer *writers =
				rules->policy->writers + seal->writers.first;

			if (!overlaps(seal, offset, size))
				continue;
			is_neighbour = false;
			if (kd_is_strict(cur_domain) ||
			    !kd_is_written_by(violation->regs, writers, seal->writers.count)) {
				snprintf(violation->place, KD_TEXT_SIZE, "%pS", _stext + offset);
				return true;
			}
		}
	}
	/* A neighbour of a sealed variable is judged like the rest of the core's data. */
	if (is_neighbour) {
		violation->key = KD_KEY_CORE;
		if (!kd_is_compartment(cur_domain))
			kd_count(neighbour_writes);
	}
	return false;
}

/* Needs kd_lock. */
bool kd_get_seal(struct kd_name *seal)
{
	if (!kd_rules || !kd_rules->keys ||
	    seal->index >= kd_rules->policy->seals_end - kd_rules->policy->seals)
		return false;
	memcpy(seal->name, kd_rules->policy->seals[seal->index].name, KD_NAME_SIZE);
	return true;
}
