// SPDX-License-Identifier: GPL-2.0
/* What the switch gate table and the policy let a compartment write, besides its own memory. */
#include "pks/owner.h"
#include "pks/strict/level.h"
#include "state/loaded.h"
#include "judge/judge.h"

static bool attached_may_write(const struct kd_sgt_module *row, ulong address)
{
	kd_for_each_row(grant, kd_sgt.named_grants, row->named_grants)
		if (address - kd_granted[grant - kd_sgt.named_grants] - grant->offset < grant->size)
			return true;
	return false;
}

static bool may_write(const struct kd_sgt_module *row, ulong address)
{
	const struct kd_descriptor *descriptor = load_acquire(kd_loaded(row)->descriptor);

	if (load_acquire(kd_loaded(row)->presence) == KD_ATTACHED)
		return attached_may_write(row, address);
	if (descriptor)
		kd_for_each_span(span, descriptor, KD_SPANS_GRANTED)
			if (kd_in_span(span, address))
				return true;
	return false;
}

/* Does the policy list the domain as a writer of this key's compartment? Interrupts off. */
bool kd_is_named_writer(struct kd_domain domain, u32 key)
{
	const struct kd_rules *rules = load_acquire(kd_rules);
	const struct kd_sgt_compartment *owner = kd_compartment_of_owner(key);

	return rules && owner &&
	       kd_policy_lists(rules->policy,
			       rules->policy->compartments[owner - kd_sgt.compartments].writers,
			       domain.number);
}

/* Does any grant let the domain write this address? Interrupts off. */
bool kd_is_granted(struct kd_domain domain, ulong address, u32 key)
{
	/* Of the global grants, a strict compartment gets only the reference counts. */
	kd_for_each(grant, kd_sgt.grants, kd_sgt.grants_end)
		if (address - (ulong)_stext - grant->offset < grant->size &&
		    (!kd_is_strict_domain(domain) || grant->size <= sizeof(u64)))
			return true;
	kd_for_each(row, kd_sgt.modules, kd_sgt.modules_end)
		if (kd_is_in_domain(row, domain) && may_write(row, address))
			return true;
	return kd_is_named_writer(domain, key);
}
