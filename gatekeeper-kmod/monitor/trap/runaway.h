/* SPDX-License-Identifier: GPL-2.0 */
/* Code that goes on after a refused store, and would do harm or never end. */
#pragma once

#include "trap/trap.h"

struct kd_violation;

int kd_runaway_init(void);
void kd_runaway_exit(void);
enum kd_outcome kd_after_refusal(struct pt_regs *regs, const struct kd_violation *violation,
				 u64 cur_domain, bool may_be_retried);
enum kd_outcome kd_follow(struct pt_regs *regs, u64 cur_domain);
