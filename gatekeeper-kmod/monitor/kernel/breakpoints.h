/* SPDX-License-Identifier: GPL-2.0 */
/* The kernel's chain of notifiers for traps, by which the monitor handles its own breakpoints. */
#pragma once

#include "kernel.h"

#define NOTIFY_STOP 0x8001

union die_args {
	MEMBER(die_args, regs, struct pt_regs *);
};

int register_die_notifier(union notifier_block *block);
int unregister_die_notifier(union notifier_block *block);

/* The registers just past a breakpoint in the kernel, or NULL if the event is anything else. */
static inline struct pt_regs *kd_breakpoint_regs(ulong event, void *data)
{
	struct pt_regs *regs = ((union die_args *)data)->regs;

	return event == ENUM__die_val__DIE_INT3 && !(regs->cs & 3) ? regs : NULL;
}
