/* SPDX-License-Identifier: GPL-2.0 */
/* Put a policy in force: its checks and blocks, and the gates of attached modules. */
#pragma once

#include "kernel/tasks.h"
#include "state/in_force.h"

/* rules.c. All but kd_hook_at() and kd_get_summary() need kd_lock. */
const struct kd_hook *kd_hook_at(const struct kd_rules *rules, ulong key);
int kd_rules_set(struct kd_policy *policy, struct kd_mode_flags mode, bool strict, char *refusal);
int kd_rules_add(const union module *module, bool strict, char *refusal);
void kd_rules_remove(const union module *module);
void kd_rules_clear(void);
void kd_rules_status(struct kd_status *status);
bool kd_get_rule(struct kd_rule *rule);
bool kd_get_summary(struct kd_summary *summary);

/* checks.c */
enum kd_access kd_access_of(const struct kd_test *test);

/* attach.c */
int kd_attach(const struct kd_sgt_module *row, const union module *module, bool has_run,
	      u32 milliseconds, char *refusal);
int kd_attach_rewritten(const struct kd_sgt_module *row, bool has_run, u32 milliseconds,
			char *refusal);
int kd_detach_all(void);
u32 kd_ungated_calls(const struct kd_sgt_module *row);
void kd_attached_status(struct kd_status *status);
bool kd_attached_within(ulong start, ulong end);

/* lingering.c */
void kd_find_inside(struct kd_search *search);
void kd_wake_lingering(void);
void kd_find_lingering(struct kd_search *search);
void kd_peek_lingering(struct kd_search *search);
