// SPDX-License-Identifier: GPL-2.0
/* Wake the monitor's threads, and keep the timers that say when their work is due. */
#include "kernel/wakers.h"

extern const volatile ulong jiffies;
ulong __msecs_to_jiffies(u32 milliseconds);

struct kd_thread kd_threads[KD_THREADS] __core_writes;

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

/* The jiffies until the timer is due; 0 only if it is not running. */
long kd_timer_left(const struct kd_timer *timer)
{
	long left = timer->due - jiffies;

	return !timer->due ? 0 : left > 0 ? left : 1;
}

/* The three wake functions work in any context. */
void kd_refill_wake(void)
{
	irq_work_queue(&kd_threads[KD_REFILL_THREAD].waker);
}

void kd_patch_thread_wake(void)
{
	irq_work_queue(&kd_threads[KD_PATCH_THREAD].waker);
}

void kd_key_thread_wake(void)
{
	irq_work_queue(&kd_threads[KD_KEY_THREAD].waker);
}

static void wake(union irq_work *waker)
{
	complete(&((struct kd_thread *)waker)->work);
}

/* A thread can be woken before it is started. */
void kd_threads_init(void)
{
	kd_for_each(thread, kd_threads, kd_threads + KD_THREADS) {
		list_init((void *)thread->work.bytes + OFFSET__completion__wait__task_list);
		init_hard_irq_work(&thread->waker, wake);
	}
}

/* Wait for pending wake-ups. The caller ensures that no new ones come. */
void kd_threads_quiet(void)
{
	kd_for_each(thread, kd_threads, kd_threads + KD_THREADS)
		irq_work_sync(&thread->waker);
}
