/* SPDX-License-Identifier: GPL-2.0 */
/* The rules that are in force. */
#pragma once

#include "tables/policy.h"

/* A function at whose start the monitor has a say. Any of the three pointers may be NULL. */
struct kd_hook {
	/* Just past its ftrace site, or where its kprobe is. */
	ulong key;
	const struct kd_function *function;
	const struct kd_sgt_entry *entry;
	const struct kd_sgt_module *module;
};

#define KD_HOOK_BUCKETS (1 << KD_HOOK_BITS)

struct kd_mode_flags {
	bool audit, keys, counts;
};

/* All that is in force, so that one store changes it. It never changes once it is published. */
struct kd_rules {
	struct kd_policy *policy;
	bool audit, keys, counts;
	/* How often each test has been evaluated since counting began. NULL without `counts`. */
	ulong *evaluations;
	/* Entries that could not be hooked. */
	u32 lost_hooks;
	/* For each of the policy's functions: its module if that is loaded, and its key if hooked.
	 */
	const union module *owners[KD_MAX_FUNCTIONS];
	ulong keys_of[KD_MAX_FUNCTIONS];
	u32 hook_count;
	struct kd_hook hooks[KD_ENTRIES + KD_MAX_FUNCTIONS];
	/* Numbers of hooks from 1, hashed by their keys. */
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
