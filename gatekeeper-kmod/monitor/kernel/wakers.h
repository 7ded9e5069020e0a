/* SPDX-License-Identifier: GPL-2.0 */
/* Ask the monitor's threads for work, now or after a time. main/threads.c runs them. */
#pragma once

#include "kernel.h"

union completion {
	BYTES(SIZE__completion);
};

struct kd_thread {
	union irq_work waker;
	union completion work;
	bool is_stopping;
} __attribute__((aligned(sizeof(long))));

enum {
	KD_REFILL_THREAD,
	KD_PATCH_THREAD,
	KD_KEY_THREAD,
	KD_THREADS,
};

extern struct kd_thread kd_threads[KD_THREADS];
void complete(union completion *completion);

void kd_threads_init(void);
void kd_threads_quiet(void);
void kd_refill_wake(void);
void kd_patch_thread_wake(void);
void kd_key_thread_wake(void);

/* A deadline for a monitor thread's work. `due` is 0 while the timer is not running. */
struct kd_timer {
	ulong due;
};

void kd_timer_start(struct kd_timer *timer, u32 milliseconds);
bool kd_timer_ends(struct kd_timer *timer);
long kd_timer_left(const struct kd_timer *timer);
