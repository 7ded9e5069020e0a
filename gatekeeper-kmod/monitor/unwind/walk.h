/* SPDX-License-Identifier: GPL-2.0 */
/* Questions about the callers of the running code. */
#pragma once

#include "tables/domain.h"
#include "tables/policy.h"

/* walk.c */
enum kd_exit {
	/* The compartment has not left, or left by a helper gate, or the unwinder cannot tell. */
	KD_UNPRIVILEGED,
	KD_BORROWED,
	/*
	 * The compartment left with no gate. The verifier has shown that it makes no such call
	 * itself, so the kernel patched this one in: ftrace, and with it any livepatch, a paravirt
	 * operation, or an attached module's static call.
	 */
	KD_DIVERTED,
	/* Like KD_DIVERTED, and the fault is in the direct callee, as in set_pte(). */
	KD_DIVERTED_LEAF,
};
enum kd_exit kd_last_exit(struct pt_regs *regs, struct kd_domain domain);
const struct kd_sgt_gate *kd_last_gate(struct pt_regs *regs, struct kd_domain domain);
bool kd_is_called_by(struct pt_regs *regs, u32 privilege);
bool kd_is_called_from(struct pt_regs *regs, u32 key);
bool kd_is_written_by(struct pt_regs *regs, const struct kd_writer *writers, u32 count);
bool kd_is_housekeeping(struct pt_regs *regs);
bool kd_is_trusted_code(struct pt_regs *regs);
ulong kd_isolated_caller(struct pt_regs *regs);
bool kd_trace_breaks_off(struct pt_regs *regs);
ulong kd_module_caller(struct pt_regs *regs);

/* raise.c */
const struct kd_sgt_gate *kd_raising_gate(const struct pt_regs *regs, u32 rights);
