/* SPDX-License-Identifier: GPL-2.0 */
/* Traps in a strict compartment. */
#pragma once

#include "kernel.h"

bool kd_strict_trap(struct pt_regs *regs, u64 cur_domain, int kind);
void kd_strict_report(struct pt_regs *regs, u32 rights);
