// SPDX-License-Identifier: GPL-2.0
/* Decide whether a doubtful access goes ahead, and report it. */
#include "monitor.h"

/* Does the policy refuse the doubtful accesses of code that has these rights? Interrupts off. */
bool kd_refuses_doubtful(u32 rights)
{
	const struct kd_rules *rules = load_acquire(kd_rules);
	u32 number = kd_rights_number(rights);

	if (!rules)
		return false;
	return number == kd_core_number() ? rules->policy->header->outside_refuses_doubtful
					  : rules->policy->conduct[number].refuses_doubtful;
}

/*
 * Returns true if the access is to be carried out, and has then counted and reported it. Otherwise
 * the caller treats it as a violation. Any context and any rights, with interrupts off.
 */
bool kd_allow_doubtful(struct kd_violation *violation)
{
	if (kd_refuses_doubtful(violation->rights))
		return false;
	violation->action = KD_ALLOWED;
	kd_report(violation);
	return true;
}
