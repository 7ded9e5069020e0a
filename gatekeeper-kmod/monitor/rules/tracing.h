/* SPDX-License-Identifier: GPL-2.0 */
/* Hooks at the start of functions, by ftrace or by a kprobe. */
#pragma once

#include "state/in_force.h"

/* These need kd_lock, and those that look at a site need readable code. */
void kd_ops_init(union ftrace_ops *ops,
		 void (*callback)(ulong, ulong, union ftrace_ops *, struct pt_regs *),
		 const void *trampoline);
int kd_ops_register(union ftrace_ops *ops);
bool kd_ops_unregister(union ftrace_ops *ops);
bool kd_site_is_overwritten(ulong site);
bool kd_site_leads_to(ulong key, const void *trampoline);
bool kd_can_hook(ulong key, bool probed);
bool kd_is_hooked(const struct kd_hook *hook);
int kd_trace_more(const struct kd_rules *old, const struct kd_rules *new, char *refusal);
void kd_trace_only(const struct kd_rules *rules);
bool kd_is_probing(void);
u32 kd_stuck_sites(void);
ulong kd_unjudged_calls(void);
