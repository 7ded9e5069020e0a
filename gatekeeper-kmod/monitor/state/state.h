/* SPDX-License-Identifier: GPL-2.0 */
/*
 * How far protection is on. Locks, outermost first: kd_lock; kprobe_mutex; ftrace_lock or the CPU
 * hotplug lock; module_mutex; text_mutex; the lock in pks/pages.c.
 */
#pragma once

#include "kernel.h"

/* Serialises changes of state against each other and against module loads. */
extern union mutex kd_lock;
/* The kernel is patched for keys. */
extern bool kd_keyed;
/* The keys only record owners: software checks enforce them, and PKS stays off. */
extern bool kd_software;
/* Nothing may be applied, released or reverted until a reboot. */
extern bool kd_locked;
/* A task may have a frame in the gatekeeper's wrapper or gates. */
extern bool kd_gates_were_used;
/* Enforce mode is on, so a bad value in a register can only mean that a guard was bypassed. */
extern bool kd_enforcing;
