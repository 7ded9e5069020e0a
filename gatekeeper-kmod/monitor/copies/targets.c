// SPDX-License-Identifier: GPL-2.0
/*
 * Each copy has a hash table of the addresses that its indirect calls have been allowed to lead to.
 * A call whose target is there skips its gate.
 */
#include "pks/cpu.h"
#include "copies/copies.h"

#define TARGETS (1 << KD_TARGET_BITS)
/* An empty row holds an address that belongs in another. So only row 0 cannot hold NULL. */
#define NOT_IN_FIRST_ROW 1

static u32 row_of(ulong target)
{
	return (u32)(target * KD_TARGET_HASH_FACTOR) >> (32 - KD_TARGET_BITS);
}

/* The description of the helper at an address, or 0. No helper's buffer is in %rax. Any context. */
u32 kd_helper_at(ulong address)
{
#define HELPER(address, description) { address, description },
	static const struct helper {
		const char *address;
		u32 description;
	} helpers[] = { KD_HELPERS(HELPER) };
	const struct helper *helper = helpers;

	for (u32 count = ARRAY_SIZE(helpers); count > 1; count -= count / 2)
		if ((ulong)helper[count / 2].address <= address)
			helper += count / 2;
	return (ulong)helper->address == address ? helper->description : 0;
}

static ulong *place_for(const struct kd_sgt_module *row, ulong target)
{
	const struct kd_copy_descriptor *copy = kd_copy_in_use(row);

	return copy && copy->targets ? (ulong *)copy->targets + row_of(target) : NULL;
}

/* For a call that has no free register to look for itself. Interrupts off. */
bool kd_target_is_allowed(const struct kd_sgt_module *row, ulong target)
{
	const ulong *allowed = place_for(row, target);

	return allowed && READ_ONCE(*allowed) == target;
}

/* Any context, with interrupts off since the rules that allow the call were read. */
void kd_target_allow(const struct kd_sgt_module *row, ulong target)
{
	ulong *allowed = place_for(row, target);
	u32 previous;

	/* Each call of a helper must have its buffer checked. */
	if (!allowed || kd_helper_at(target))
		return;
	previous = kd_is_compartment(kd_this_cpu->cur_domain) ? kd_seize_monitor() : 0;
	WRITE_ONCE(*allowed, target);
	kofferdam_close(previous);
}

/* The rules have changed, or what lies at an address has. Needs kd_lock. */
void kd_targets_forget(void)
{
	kd_for_each(copy, kd_copies, kd_copies + (kd_has_copies ? KD_MODULES : 0)) {
		ulong *targets = copy->is_held ? (ulong *)copy->descriptor->targets : NULL;

		for (u32 row = 0; targets && row < TARGETS; row++)
			WRITE_ONCE(targets[row], row ? 0 : NOT_IN_FIRST_ROW);
	}
}
