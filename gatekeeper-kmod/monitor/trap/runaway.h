/* SPDX-License-Identifier: GPL-2.0 */
/* Code that goes on after a refused store, and would do harm or never end. */
#pragma once

#include "trap/trap.h"

/* A store this near an overflow's last store is part of it. Longer strides skip guard pages. */
#define KD_STRIDE PAGE_SIZE
/* This many steps take a few seconds, which the lockup detectors allow. */
#define KD_MOST_STEPS (1 << 21)
#define KD_MOST_RETRIES 1024

struct kd_violation;

static inline bool kd_is_near(ulong address, ulong other)
{
	return address - other + KD_STRIDE <= 2 * KD_STRIDE;
}

int kd_runaway_init(void);
void kd_runaway_exit(void);
enum kd_outcome kd_end_now(struct pt_regs *regs, u32 rights, const char *why);
bool kd_is_ending(const struct pt_regs *regs);
bool kd_can_end_safely(const struct pt_regs *regs, bool is_killed);
enum kd_outcome kd_after_refusal(struct pt_regs *regs, const struct kd_violation *violation,
				 u64 cur_domain, bool may_be_retried);
enum kd_outcome kd_follow(struct pt_regs *regs, u64 cur_domain);
