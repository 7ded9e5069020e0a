// SPDX-License-Identifier: GPL-2.0
/*
 * The threads that do sleeping work for callers that cannot sleep. The refill thread changes keys
 * for all pools. Callers wait for it, so whatever needs the kernel's own locks or walks all page
 * tables goes to the patch thread. The key thread evicts virtual keys.
 */
#include "memory.h"
#include "pks/rights.h"
#include "main/life_cycle.h"
#include "main/main.h"

union task_struct *kthread_create_on_node(int (*)(void *), void *data, int node, const char *, ...);
int kthread_stop(union task_struct *task);
bool kthread_should_stop(void);
long wait_for_completion_interruptible_timeout(union completion *completion, ulong jiffies);

static union task_struct *tasks[KD_THREADS];
static const char names[][16] = { "kofferdam-heap", "kofferdam-mend", "kofferdam-keys" };

static long sooner(long one, long other)
{
	return one && (!other || one < other) ? one : other;
}

/* Run a thread's jobs. Returns the jiffies until the next is due, or 0. */
static long work(ulong index)
{
	long due = 0;

	kd_for_each_call(call, work[index])
		due = sooner(due, (*call)());
	return due;
}

static bool has_work(ulong index)
{
	kd_for_each_call(call, work[index])
		return true;
	return false;
}

static int run(void *index)
{
	struct kd_thread *thread = &kd_threads[(ulong)index];

	while (!READ_ONCE(thread->is_stopping)) {
		long due = work((ulong)index);

		wait_for_completion_interruptible_timeout(&thread->work, due ?: __LONG_MAX__);
	}
	while (!kthread_should_stop())
		msleep(1);
	return 0;
}

/* These two need kd_lock. */
int kd_threads_start(void)
{
	for (ulong i = 0; i < KD_THREADS; i++) {
		union task_struct *task;

		if (!has_work(i))
			continue;
		WRITE_ONCE(kd_threads[i].is_stopping, false);
		task = kthread_create_on_node(run, (void *)i, NO_NODE, "%s", names[i]);
		if (is_error(task)) {
			kd_threads_stop();
			return -ENOMEM;
		}
		kd_set(tasks[i], task);
		wake_up_process(task);
	}
	return 0;
}

/* The refill thread stops last, since the others may need it. */
void kd_threads_stop(void)
{
	for (u32 i = KD_THREADS; i--;) {
		if (!tasks[i])
			continue;
		WRITE_ONCE(kd_threads[i].is_stopping, true);
		complete(&kd_threads[i].work);
		kthread_stop(tasks[i]);
		kd_set(tasks[i], NULL);
	}
}
