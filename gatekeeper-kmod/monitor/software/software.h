/* SPDX-License-Identifier: GPL-2.0 */
/* The slow path of software checks. It runs in any context, with interrupts off. */
#pragma once

#include "tables/sgt.h"
#include "trap/trap.h"

extern const struct kd_site kd_software_sites[], kd_software_sites_end[];
extern const struct kd_site kd_copy_sites[], kd_copy_sites_end[];

/* The bytes that a module is about to write, by one instruction or by one call of a helper. */
struct kd_write {
	const struct kd_sgt_module *module;
	struct pt_regs *regs;
	/* Where the write is made. A refusal changes regs->ip. */
	ulong ip;
	ulong start, size;
	/* Several variables may lie in it, as opposed to the operand of one instruction. */
	bool is_range;
};

/* loops.c */
void kd_loop_refused(const struct kd_write *write, ulong address);
bool kd_loop_continues(const struct kd_write *write);
bool kd_loop_is_running(void);

/* check.c */
int kd_software_init(void);
void kd_software_exit(void);
void kd_software_status(struct kd_status *status);
