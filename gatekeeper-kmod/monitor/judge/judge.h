/* SPDX-License-Identifier: GPL-2.0 */
/* What bears on whether an access may go ahead. */
#pragma once

#include "unwind/walk.h"
#include "report/violations.h"

/* grants.c */
bool kd_is_named_writer(u32 rights, u32 key);
bool kd_is_granted(u32 rights, ulong address, u32 key);

/* excuses.c */
bool kd_is_kernels_own_write(struct pt_regs *regs);
bool kd_is_handed_over(const struct kd_violation *violation, u64 word);
bool kd_write_is_granted(const struct kd_violation *violation, u64 word, enum kd_exit exit);
bool kd_is_excused(const struct kd_violation *violation, u64 word);

/* closed.c */
ulong kd_room_before_closed(ulong address, u32 holder, ulong size);

/* opened.c */
bool kd_page_open(ulong address, u32 holder);
void kd_opened_review(const struct kd_rules *rules);
void kd_opened_status(struct kd_status *status);

/* seals.c */
int kd_seals_follow(void);
bool kd_seals_pass(struct pt_regs *regs, ulong address);
bool kd_seals_refuse(struct kd_violation *violation, u64 word);
bool kd_get_seal(struct kd_name *seal);
