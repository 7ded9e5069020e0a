/* SPDX-License-Identifier: GPL-2.0 */
/* Decide whether an access may go ahead: grants, closed memory, opened pages and seals. */
#pragma once

#include "report/violations.h"
#include "judge/decide.h"

/* grants.c */
bool kd_is_named_writer(struct kd_domain domain, u32 key);
bool kd_is_granted(struct kd_domain domain, ulong address, u32 key);

/* facts.c */
enum kd_verdict kd_judge_access(struct kd_violation *violation, enum kd_target target,
				u64 cur_domain);
bool kd_is_overrun(const struct kd_violation *violation);

/* closed.c */
ulong kd_room_before_closed(ulong address, u32 owner, ulong size);

/* opened.c */
bool kd_page_open(ulong address, u32 owner);
void kd_opened_review(const struct kd_rules *rules);
void kd_opened_status(struct kd_status *status);

/* seals.c */
int kd_seals_follow(void);
bool kd_seals_pass(struct pt_regs *regs, ulong address);
bool kd_seals_refuse(struct kd_violation *violation, u64 cur_domain);
bool kd_get_seal(struct kd_name *seal);
