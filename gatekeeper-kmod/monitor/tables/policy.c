// SPDX-License-Identifier: GPL-2.0
/* Look things up in a policy. Any context. */
#include "tables/policy.h"

/* In rows of `words` numbers each, sorted by their first. */
static const u32 *bisect(const u32 *rows, ulong count, u32 words, u32 wanted)
{
	for (; count > 1; count -= count / 2)
		if (rows[count / 2 * words] <= wanted)
			rows += count / 2 * words;
	return count && *rows == wanted ? rows : NULL;
}

const struct kd_denial *kd_policy_denial(const struct kd_policy *policy, u32 exit)
{
	return (const void *)bisect(&policy->denials->exit, KD_COUNT(policy, denials), 2, exit);
}

/* Does this entry return an error while its compartment is in quarantine? */
bool kd_policy_fails(const struct kd_policy *policy, const struct kd_sgt_entry *entry)
{
	return bisect(policy->failing, KD_COUNT(policy, failing), 1, entry - kd_sgt.entries);
}

bool kd_policy_lists(const struct kd_policy *policy, struct kd_rows list, u32 number)
{
	return bisect(policy->listed + list.first, list.count, 1, number);
}

/* May a compartment call this function of vmlinux, though it may not call all of the core? */
bool kd_policy_lets_call(const struct kd_policy *policy, u32 compartment, ulong target)
{
	return in_kernel_text(target) &&
	       kd_policy_lists(policy, policy->compartments[compartment].callable,
			       target - (ulong)_stext);
}

bool kd_policy_shares(const struct kd_policy *policy, u32 routine)
{
	return bisect(policy->shared, KD_COUNT(policy, shared), 1, routine);
}

/* Are the pointers that go through this exit left unvetted? */
bool kd_policy_spares(const struct kd_policy *policy, u32 exit)
{
	return bisect(policy->unvetted, KD_COUNT(policy, unvetted), 1, exit);
}

bool kd_policy_trusts(const struct kd_policy *policy, const char *module)
{
	kd_for_each(trusted, policy->trusted, policy->trusted_end)
		if (!strcmp(trusted->name, module))
			return true;
	return false;
}

bool kd_policy_mentions(const struct kd_policy *policy, const char *module)
{
	kd_for_each(function, policy->functions, policy->functions_end)
		if (!strcmp(function->module, module))
			return true;
	return false;
}
