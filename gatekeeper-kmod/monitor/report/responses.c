// SPDX-License-Identifier: GPL-2.0
/* Choose the response to a violation, and track which compartments are in quarantine. */
#include "pks/rights.h"
#include "state/state.h"
#include "events/ring.h"
#include "report/violations.h"

static bool quarantined[KD_COMPARTMENTS + 1];

/* The action that a response comes to in the current context. Interrupts off. */
enum kd_action kd_action_for(enum kd_response response)
{
	const union task_struct *task = current_task();

	switch (response) {
	case KD_LOG:
		return KD_BLOCKED;
	case KD_QUARANTINE:
		return KD_QUARANTINED;
	case KD_PANIC:
		return KD_PANICKED;
	case KD_KILL:
		break;
	}
	/* Kernel threads and init cannot be ended, and an interrupt is not the task's doing. */
	if (preempt_count() & PREEMPT_NOT_TASK || task->flags & PF_KTHREAD || task->tgid == 1)
		return KD_BLOCKED;
#if OPTIONAL_SIZE__task_struct__softirq_disable_cnt
	/* A real-time kernel counts softirqs in the task that runs them. */
	if (task->softirq_disable_cnt & PREEMPT_SOFTIRQ)
		return KD_BLOCKED;
#endif
	return KD_KILLED;
}

/* Interrupts off. `rules` may be NULL. */
enum kd_action kd_response(const struct kd_rules *rules, struct kd_domain domain)
{
	bool has_choice = rules && !rules->audit && !kd_is_core(domain);

	return kd_action_for(has_choice ? rules->policy->compartments[domain.number].response
					: KD_KILL);
}

/* Any context, with the monitor's rights. Does not wait: each later entry sees the flag. */
void kd_quarantine(struct kd_domain domain)
{
	__atomic_store_n(&quarantined[domain.number], true, __ATOMIC_SEQ_CST);
}

bool kd_is_quarantined(u32 compartment)
{
	return READ_ONCE(quarantined[compartment]);
}

static void release(u32 compartment)
{
	if (kd_is_quarantined(compartment))
		kd_set(quarantined[compartment], false);
}

/* A quarantine lasts only while the rules in force ask for one. Needs kd_lock. */
void kd_quarantine_review(void)
{
	for (u32 number = 0; number < kd_core_number(); number++)
		if (!kd_rules || kd_rules->audit ||
		    kd_rules->policy->compartments[number].response != KD_QUARANTINE)
			release(number);
}

/* Needs kd_lock. */
int kd_release(const char *name)
{
	if (kd_locked)
		return -EROFS;
	for (u32 number = 0; number < kd_core_number(); number++) {
		if (strncmp(kd_compartment_name(number), name, KD_NAME_SIZE))
			continue;
		if (!kd_is_quarantined(number))
			return -EALREADY;
		release(number);
		kd_notice("%s is released from quarantine", kd_compartment_name(number));
		return 0;
	}
	return -ENOENT;
}
