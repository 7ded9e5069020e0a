/* SPDX-License-Identifier: GPL-2.0 */
/* Switch the strict level on and off, and follow its modules and the kernel's tracers. */
#pragma once

#include "tables/sgt.h"

/* state.c */
bool kd_strict_refuses(char *refusal);
int kd_strict_start(void);
void kd_strict_stop(void);
void kd_strict_follow(const struct kd_sgt_module *row);
void kd_strict_status(struct kd_status *status);
u32 kd_strict_data_key(const struct kd_sgt_module *row, ulong page);

/* tracers.c */
void kd_tracers_notice_module(const union module *module);
void kd_tracers_review(void);

/* For the hooks, which every bundle has. */
#if KD_STRICT
void kd_strict_forget(ulong area);
void kd_tracers_notice_ftrace(void);
void kd_tracers_notice_probe(void);
#else
static inline void kd_strict_forget(ulong area __unused)
{
}

static inline void kd_tracers_notice_ftrace(void)
{
}

static inline void kd_tracers_notice_probe(void)
{
}
#endif
