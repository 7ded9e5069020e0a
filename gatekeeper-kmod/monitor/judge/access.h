/* SPDX-License-Identifier: GPL-2.0 */
/* What the instruction that has trapped accesses. */
#pragma once

#include "x86/insn.h"
#include "report/violations.h"

/* Decodes the instruction that `regs` are about to run. */
bool kd_insn_decode(union insn *insn, const struct pt_regs *regs);
bool kd_access_is_named(const struct pt_regs *regs);
bool kd_access_is_atomic(const struct pt_regs *regs);
bool kd_access_fail(struct pt_regs *regs, ulong error, ulong address);
ulong kd_operand_address(union insn *insn, struct pt_regs *regs);
ulong kd_access_size(const struct kd_violation *violation);
ulong kd_access_repeat(const struct kd_violation *violation, ulong room);
