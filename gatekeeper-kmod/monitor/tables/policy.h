/* SPDX-License-Identifier: GPL-2.0 */
/* A compiled policy, whose layouts policy_module.py writes, and the rules that are in force. */
#pragma once

#include "tables/sgt.h"
#include "tables/views.h"

#define KD_COUNT(policy, array) ((ulong)((policy)->array##_end - (policy)->array))

struct kd_policy_header {
	struct kd_table_header table;
	char gatekeeper[KD_IDENTITY_SIZE], identity[KD_IDENTITY_SIZE];
	u32 refuses_sensitive, outside_refuses_doubtful;
	u32 counts[20];
};

enum kd_test_kind {
	KD_TEST_BLOCK,
	KD_TEST_ARGUMENT,
	KD_TEST_RESULT,
};

/* See Test and Reading in rules.py. */
struct kd_test {
	u64 forbidden, otherwise;
	u32 line;
	struct kd_rows ranges;
	s32 offsets[KD_MAX_OFFSETS];
	u8 kind, position, depth, size, is_signed, big_endian, shift, bits;
	char subject[KD_NAME_SIZE];
};

struct kd_range {
	u64 low, high;
};

struct kd_function {
	char module[KD_NAME_SIZE];
	struct kd_build_id build_id;
	char name[KD_TEXT_SIZE];
	u32 offset;
	struct kd_rows tests;
	u8 probed, slots, copy_position, copy_size;
};

/*
 * One for each compartment, with rows of `listed`. If it is restricted, it may call these
 * compartments and these functions through a pointer; and `writers` may write it.
 */
struct kd_conduct {
	u32 response, is_restricted;
	struct kd_rows reach, callable, writers;
	u16 private_heap, refuses_doubtful;
};

struct kd_denial {
	u32 exit;
	s32 result;
};

struct kd_named {
	char name[KD_NAME_SIZE];
};

#define KD_ANY_CACHE 0xffff

/* See Permit in rules.py. */
struct kd_permit {
	struct kd_rows routines;
	u16 memory, cache;
	u32 type_size, offset, size;
};

/* Both count from _stext. */
struct kd_seal {
	u32 offset, size;
	struct kd_rows writers;
	char name[KD_NAME_SIZE];
};

struct kd_writer {
	u32 offset, size;
};

/* A piece of the bundle's rules.json, which the monitor only keeps for kofferdam-ctl. */
struct kd_summary_row {
	char text[64];
};

/* The arrays of numbers are sorted, and so are `denials`; `listed` within each list. */
struct kd_policy {
	const struct kd_policy_header *header;
	const struct kd_program *programs, *programs_end;
	const struct kd_bitmap *bitmaps, *bitmaps_end;
	const struct kd_node *nodes, *nodes_end;
	const struct kd_system_call *system_calls, *system_calls_end;
	const struct kd_named *modules, *modules_end;
	const struct kd_test *tests, *tests_end;
	const struct kd_range *ranges, *ranges_end;
	const struct kd_function *functions, *functions_end;
	const struct kd_conduct *conduct, *conduct_end;
	const struct kd_denial *denials, *denials_end;
	const u32 *failing, *failing_end;
	const u32 *listed, *listed_end;
	const struct kd_named *trusted, *trusted_end;
	const struct kd_permit *permits, *permits_end;
	const struct kd_named *caches, *caches_end;
	const u32 *shared, *shared_end;
	const u32 *unvetted, *unvetted_end;
	const struct kd_seal *seals, *seals_end;
	const struct kd_writer *writers, *writers_end;
	const struct kd_summary_row *summary, *summary_end;
	ulong hits[KD_MAX_TESTS];
};

/* A function at whose start the monitor has a say. Any of the three pointers may be NULL. */
struct kd_hook {
	/* Just past its ftrace site, or where its kprobe is. */
	ulong key;
	const struct kd_function *function;
	const struct kd_sgt_entry *entry;
	const struct kd_sgt_module *module;
};

#define KD_HOOK_BUCKETS (1 << KD_HOOK_BITS)

struct kd_manner {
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

static inline struct kd_manner kd_manner_of(const struct kd_rules *rules)
{
	return (struct kd_manner){ rules->audit, rules->keys, rules->counts };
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

/* report/observe.c */
ulong *kd_evaluation_counters(void);
void kd_observe_loss(void);

/* policy.c */
bool kd_policies_key(void);
void kd_policies_exit(void);
struct kd_policy *kd_policy_named(const char *identity);
const struct kd_denial *kd_policy_denial(const struct kd_policy *policy, u32 exit);
bool kd_policy_fails(const struct kd_policy *policy, const struct kd_sgt_entry *entry);
bool kd_policy_lists(const struct kd_policy *policy, struct kd_rows list, u32 number);
bool kd_policy_lets_call(const struct kd_policy *policy, u32 compartment, ulong target);
bool kd_policy_shares(const struct kd_policy *policy, u32 routine);
bool kd_policy_spares(const struct kd_policy *policy, u32 exit);
bool kd_policy_trusts(const struct kd_policy *policy, const char *module);
bool kd_policy_mentions(const struct kd_policy *policy, const char *module);
bool kd_get_trusted(struct kd_name *trusted);

/* rules/rules.c. All but the first and the last need kd_lock. */
const struct kd_hook *kd_hook_at(const struct kd_rules *rules, ulong key);
int kd_rules_set(struct kd_policy *policy, struct kd_manner manner, bool strict, char *refusal);
int kd_rules_add(const union module *module, bool strict, char *refusal);
void kd_rules_remove(const union module *module);
void kd_rules_clear(void);
void kd_rules_status(struct kd_status *status);
bool kd_get_rule(struct kd_rule *rule);
bool kd_get_summary(struct kd_summary *summary);

/* rules/tracing.c. These need kd_lock, and those that look at a site need readable code. */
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
