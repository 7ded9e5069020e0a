/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Count the tasks that may be asleep in one of the gatekeeper's hooks, so that it stays loaded
 * until they have left. Each CPU counts on a cache line of its own. The counters lie in the general
 * heap, so that a hook can write them with a compartment's rights.
 */
#pragma once

#include "kernel.h"

struct kd_sleepers {
	ulong entered, left;
} __attribute__((aligned(64)));

extern struct kd_sleepers *kd_sleepers;

/* Any context. A task may leave on another CPU than it entered on. */
static inline void kd_sleeper_enter(void)
{
	atomic_add(kd_sleepers[cpu_number()].entered, 1);
}

static inline void kd_sleeper_leave(void)
{
	atomic_add(kd_sleepers[cpu_number()].left, 1);
}

int kd_sleepers_init(void);
void kd_sleepers_exit(void);
bool kd_has_sleepers(void);
void kd_sleepers_await(void);
