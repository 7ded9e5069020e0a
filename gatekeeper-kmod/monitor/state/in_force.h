/* SPDX-License-Identifier: GPL-2.0 */
/* The rules that are in force. */
#pragma once

#include "tables/policy.h"

/* A function whose start the monitor has hooked. Any of the three pointers may be NULL. */
struct kd_hook {
	/* The address just past the function's ftrace site, or that of its kprobe. */
	ulong key;
	const struct kd_function *function;
	const struct kd_sgt_entry *entry;
	const struct kd_sgt_module *module;
};

#define KD_HOOK_BUCKETS (1 << KD_HOOK_BITS)

struct kd_mode_flags {
	bool audit, keys, counts;
};

/* All rules in force, so that one pointer store replaces them. Immutable once published. */
struct kd_rules {
	struct kd_policy *policy;
	bool audit, keys, counts;
	/* How often each test has been evaluated since counting began. NULL without `counts`. */
	ulong *evaluations;
	/* Entries that could not be hooked. */
	u32 lost_hooks;
	/* For each function of the policy: its module if loaded, and its hook's key if hooked. */
	const union module *owners[KD_MAX_FUNCTIONS];
	ulong keys_of[KD_MAX_FUNCTIONS];
	u32 hook_count;
	struct kd_hook hooks[KD_ENTRIES + KD_MAX_FUNCTIONS];
	/* Indices into `hooks` plus 1, hashed by key. 0 is a free bucket. */
	u32 buckets[KD_HOOK_BUCKETS];
};

/* NULL while protection is off. Needs kd_lock, or interrupts off. */
extern const struct kd_rules *kd_rules;

#define kd_for_each_hook(hook, rules) \
	kd_for_each(hook, (rules)->hooks, (rules)->hooks + (rules)->hook_count)

static inline bool kd_hook_is_probed(const struct kd_hook *hook)
{
	return hook->function && hook->function->probed;
}

static inline struct kd_mode_flags kd_mode_flags_of(const struct kd_rules *rules)
{
	return (struct kd_mode_flags){ rules->audit, rules->keys, rules->counts };
}

/* Nothing is blocked before the first rules are in force. */
static inline bool kd_is_auditing(const struct kd_rules *rules)
{
	return !rules || rules->audit;
}

/* Any context and any rights. */
static inline void kd_count_evaluation(const struct kd_rules *rules, const struct kd_test *test)
{
	if (rules->evaluations)
		atomic_add(rules->evaluations[test - rules->policy->tests], 1);
}
