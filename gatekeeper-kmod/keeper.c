// SPDX-License-Identifier: GPL-2.0
/* The thread that does for all pools what their users cannot: it changes keys, and so sleeps. */
#include "monitor.h"

union completion {
	BYTES(SIZE__completion);
};

union task_struct *kthread_create_on_node(int (*)(void *), void *data, int node, const char *, ...);
int kthread_stop(union task_struct *task);
bool kthread_should_stop(void);
long wait_for_completion_interruptible_timeout(union completion *completion, ulong jiffies);
void complete(union completion *completion);

static union task_struct *keeper;
static bool stopping __core_writes;
static union completion work __core_writes;
static union irq_work waker __core_writes;

static int keep(void *unused __unused)
{
	while (!READ_ONCE(stopping)) {
		long due;

		if (kd_strict_is_on())
			kd_stacks_refill();
		kd_tables_tend();
		kd_pools_tend();
		due = KD_SEALS_CREDS ? kd_creds_tend() : 0;
		wait_for_completion_interruptible_timeout(&work, due ?: __LONG_MAX__);
	}
	while (!kthread_should_stop())
		msleep(1);
	return 0;
}

/* Any context. */
void kd_keeper_wake(void)
{
	irq_work_queue(&waker);
}

static void wake(union irq_work *unused __unused)
{
	complete(&work);
}

/* These three need kd_lock. */
int kd_keeper_start(void)
{
	union task_struct *task;

	memset(&work, 0, sizeof(work));
	list_init((void *)work.bytes + OFFSET__completion__wait__task_list);
	init_hard_irq_work(&waker, wake);
	stopping = false;
	task = kthread_create_on_node(keep, NULL, NO_NODE, "kofferdam-heap");
	if (is_error(task))
		return -ENOMEM;
	kd_set(keeper, task);
	wake_up_process(task);
	return 0;
}

void kd_keeper_stop(void)
{
	if (!keeper)
		return;
	WRITE_ONCE(stopping, true);
	complete(&work);
	kthread_stop(keeper);
	kd_set(keeper, NULL);
}

/* Nothing wakes it any more. */
void kd_keeper_quiet(void)
{
	irq_work_sync(&waker);
}
