// SPDX-License-Identifier: GPL-2.0
/*
 * The threads that do what the monitor's callers cannot, since it sleeps. The keeper changes keys
 * for all pools. Callers wait for it, so whatever needs the kernel's own locks or walks all page
 * tables is the mender's, and the lender takes keys back from tenants.
 */
#include "monitor.h"

union completion {
	BYTES(SIZE__completion);
};

struct thread {
	union irq_work waker;
	union completion work;
	bool is_stopping;
} __attribute__((aligned(sizeof(long))));

extern const volatile ulong jiffies;
ulong __msecs_to_jiffies(u32 milliseconds);
union task_struct *kthread_create_on_node(int (*)(void *), void *data, int node, const char *, ...);
int kthread_stop(union task_struct *task);
bool kthread_should_stop(void);
long wait_for_completion_interruptible_timeout(union completion *completion, ulong jiffies);
void complete(union completion *completion);

enum {
	KEEPER,
	MENDER,
	LENDER
};

static struct thread threads[KD_TENANTS ? LENDER + 1 : MENDER + 1] __core_writes;
static union task_struct *tasks[ARRAY_SIZE(threads)];
static const char names[][16] = { "kofferdam-heap", "kofferdam-mend", "kofferdam-lend" };

void kd_timer_start(struct kd_timer *timer, u32 milliseconds)
{
	timer->due = (jiffies + __msecs_to_jiffies(milliseconds)) ?: 1;
}

bool kd_timer_ends(struct kd_timer *timer)
{
	bool has_ended = timer->due && (long)(timer->due - jiffies) <= 0;

	if (has_ended)
		timer->due = 0;
	return has_ended;
}

/* In jiffies; 0 only if it is not running. */
long kd_timer_left(const struct kd_timer *timer)
{
	long left = timer->due - jiffies;

	return !timer->due ? 0 : left > 0 ? left : 1;
}

static long sooner(long one, long other)
{
	return one && (!other || one < other) ? one : other;
}

/* These return in how many jiffies the thread is due again, or 0. */
static long keep(void)
{
	long due;

	if (kd_strict_is_on())
		kd_stacks_refill();
	kd_table_pool_tend();
	due = kd_strays_key();
	due = sooner(due, kd_pools_tend());
	return sooner(due, KD_SEALS_CREDS ? kd_creds_tend() : 0);
}

static long work(ulong index)
{
	if (KD_TENANTS && index == LENDER)
		return kd_tenants_tend();
	if (index == MENDER)
		return sooner(KD_SEALS_CREDS ? kd_count_sites_mend() : 0, kd_strays_walk());
	return keep();
}

static int run(void *index)
{
	struct thread *thread = &threads[(ulong)index];

	while (!READ_ONCE(thread->is_stopping)) {
		long due = work((ulong)index);

		wait_for_completion_interruptible_timeout(&thread->work, due ?: __LONG_MAX__);
	}
	while (!kthread_should_stop())
		msleep(1);
	return 0;
}

/* These work in any context. */
void kd_keeper_wake(void)
{
	irq_work_queue(&threads[KEEPER].waker);
}

void kd_mender_wake(void)
{
	irq_work_queue(&threads[MENDER].waker);
}

#if KD_TENANTS
void kd_lender_wake(void)
{
	irq_work_queue(&threads[LENDER].waker);
}
#endif

static void wake(union irq_work *waker)
{
	complete(&((struct thread *)waker)->work);
}

/* A thread can be woken before it is started. */
void kd_threads_init(void)
{
	kd_for_each(thread, threads, threads + ARRAY_SIZE(threads)) {
		list_init((void *)thread->work.bytes + OFFSET__completion__wait__task_list);
		init_hard_irq_work(&thread->waker, wake);
	}
}

/* These three need kd_lock. */
int kd_threads_start(void)
{
	for (ulong i = 0; i < ARRAY_SIZE(threads); i++) {
		union task_struct *task;

		WRITE_ONCE(threads[i].is_stopping, false);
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

/* The keeper goes last, since the others may need it. */
void kd_threads_stop(void)
{
	for (u32 i = ARRAY_SIZE(threads); i--;) {
		if (!tasks[i])
			continue;
		WRITE_ONCE(threads[i].is_stopping, true);
		complete(&threads[i].work);
		kthread_stop(tasks[i]);
		kd_set(tasks[i], NULL);
	}
}

/* Nothing wakes them any more. */
void kd_threads_quiet(void)
{
	kd_for_each(thread, threads, threads + ARRAY_SIZE(threads))
		irq_work_sync(&thread->waker);
}
