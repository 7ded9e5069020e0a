// SPDX-License-Identifier: GPL-2.0
/* Find out whether any task is still inside one of the gatekeeper's hooks. */
#include "memory.h"
#include "kernel/sleepers.h"

struct kd_sleepers *kd_sleepers;

int kd_sleepers_init(void)
{
	return (kd_sleepers = vzalloc(nr_cpu_ids * sizeof(*kd_sleepers))) ? 0 : -ENOMEM;
}

void kd_sleepers_exit(void)
{
	vfree(kd_sleepers);
}

/* Exits are summed first, so that no task's exit is counted without its entry. */
bool kd_has_sleepers(void)
{
	ulong left = 0, entered = 0;

	kd_for_each(cpu, kd_sleepers, kd_sleepers + nr_cpu_ids)
		left += load_acquire(cpu->left);
	kd_for_each(cpu, kd_sleepers, kd_sleepers + nr_cpu_ids)
		entered += load_acquire(cpu->entered);
	return entered != left;
}

/*
 * Wait until no task is in a hook. The hooks must be unreachable already. The grace periods cover a
 * hook's instructions before kd_sleeper_enter() and after kd_sleeper_leave().
 */
void kd_sleepers_await(void)
{
	synchronize_rcu_tasks();
	while (kd_has_sleepers())
		msleep(10);
	synchronize_rcu_tasks();
}
