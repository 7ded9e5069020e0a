// SPDX-License-Identifier: GPL-2.0
/*
 * Work out which functions and gates the policy concerns, among the modules that are loaded, and
 * put that in force. What either the old or the new rules need is hooked before the one store
 * that changes them, so each call is judged wholly by one or the other.
 */
#include "pks/rights.h"
#include "state/loaded.h"
#include "state/state.h"
#include "text/fingerprint.h"
#include "heap/heap.h"
#include "report/doubtful.h"
#include "report/observe.h"
#include "judge/judge.h"
#include "copies/copies.h"
#include "rules/rules.h"
#include "rules/tracing.h"

static struct kd_rules tables[2];

struct update {
	struct kd_rules *rules;
	/* A module to include though it is not yet live, and one to leave out. */
	const union module *coming, *going;
	/* A function that cannot be hooked fails the update; with `coming`, only one of its own. */
	bool strict;
	char *refusal;
	int error;
};

static ulong bucket_for(const struct kd_rules *rules, ulong key)
{
	ulong bucket = hash_address(key, KD_HOOK_BITS);

	/* At least half of the buckets are free, so the search ends. */
	while (rules->buckets[bucket] && rules->hooks[rules->buckets[bucket] - 1].key != key)
		bucket = (bucket + 1) % KD_HOOK_BUCKETS;
	return bucket;
}

/* Any context. */
const struct kd_hook *kd_hook_at(const struct kd_rules *rules, ulong key)
{
	u32 number = rules ? rules->buckets[bucket_for(rules, key)] : 0;

	return number ? &rules->hooks[number - 1] : NULL;
}

static void miss(struct update *update, const union module *module, const char *function,
		 const char *why)
{
	if (update->error || !update->strict || (update->coming && module != update->coming))
		return;
	update->error = -EBUSY;
	snprintf(update->refusal, KD_REFUSAL_SIZE, "%s in %s cannot be hooked: %s", function,
		 module && module != &__this_module ? module->name : "vmlinux", why);
}

static struct kd_hook *add_hook(struct update *update, const union module *module,
				const char *function, ulong key, bool probed)
{
	struct kd_rules *rules = update->rules;
	u32 *number = &rules->buckets[bucket_for(rules, key)];

	if (!*number && !kd_hook_at(kd_rules, key) && !kd_can_hook(key, probed)) {
		miss(update, module, function,
		     "ftrace does not know it, or something else has patched its start");
		return NULL;
	}
	if (!*number)
		*number = ++rules->hook_count;
	rules->hooks[*number - 1].key = key;
	return &rules->hooks[*number - 1];
}

static bool has_rules_now(const union module *module)
{
	for (u32 i = 0; kd_rules && i < KD_MAX_FUNCTIONS; i++)
		if (kd_rules->owners[i] == module)
			return true;
	return false;
}

/*
 * Find a module by name, but only one whose unloading will notify us and so wait for kd_lock: one
 * that is live, or one that is starting or stopping and that we have been following.
 */
static const union module *find_owner(const struct update *update, const char *name)
{
	const union module *found = NULL;

	mutex_lock(&module_mutex);
	kd_list_for_each(module, const union module, &modules, list)
		if (!strcmp(module->name, name) && module != update->going &&
		    (module->state == ENUM__module_state__MODULE_STATE_LIVE ||
		     module == update->coming || has_rules_now(module)))
			found = module;
	mutex_unlock(&module_mutex);
	return found;
}

static void add_function(struct update *update, const struct kd_function *function)
{
	struct kd_rules *rules = update->rules;
	ulong index = function - rules->policy->functions;
	struct kd_span text = { (ulong)_stext, _etext - _stext };
	const union module *module = NULL;
	struct kd_hook *hook;

	if (*function->module) {
		if (!(module = rules->owners[index] = find_owner(update, function->module)))
			return;
		text = kd_text_of(module);
	}
	if ((module && !kd_has_build_id(module, &function->build_id)) ||
	    function->offset >= text.size) {
		miss(update, module, function->name, "the policy was made for another build");
		return;
	}
	hook = add_hook(update, module, function->name,
			text.start + function->offset + (function->probed ? 0 : BRANCH_SIZE),
			function->probed);
	if (hook) {
		hook->function = function;
		hook->module = kd_module_at(hook->key);
		rules->keys_of[index] = hook->key;
	}
}

static void add_entries(struct update *update, const struct kd_sgt_module *row)
{
	const struct kd_loaded *loaded = kd_loaded(row);
	struct kd_rules *rules = update->rules;
	bool all = rules->counts ||
		   (rules->keys && !kd_wants_copy(row) && loaded->presence == KD_ATTACHED);

	if (!loaded->module || loaded->module == update->going)
		return;
	kd_for_each_row(entry, kd_sgt.entries, row->entries) {
		ulong start = kd_address_of(loaded, entry->place);
		struct kd_hook *hook;

		if (!start || entry->site == KD_NO_SITE ||
		    !(all || kd_policy_fails(rules->policy, entry)))
			continue;
		hook = add_hook(update, loaded->module, kd_sgt.pool + entry->name,
				start + entry->site + BRANCH_SIZE, false);
		if (hook) {
			hook->entry = entry;
			hook->module = row;
		}
		rules->lost_hooks += !hook;
	}
}

static bool is_watched(const struct kd_rules *rules, const struct kd_sgt_module *row,
		       const struct kd_sgt_exit *exit)
{
	if (!rules || rules->counts)
		return rules;
	/* Without its compartment's rights, a gate checks its target only if it is watched. */
	if (exit->is_indirect)
		return !rules->keys || kd_wants_copy(row) ||
		       rules->policy->compartments[row->compartment].is_restricted;
	return kd_policy_denial(rules->policy, exit - kd_sgt.exits);
}

static void watch(const struct kd_rules *one, const struct kd_rules *other)
{
	kd_for_each(row, kd_sgt.modules, kd_sgt.modules_end)
		kd_for_each_row(exit, kd_sgt.exits, row->exits)
			WRITE_ONCE(kofferdam_watched[exit - kd_sgt.exits],
				   is_watched(one, row, exit) || is_watched(other, row, exit));
}

static void publish(const struct kd_rules *rules)
{
	bool counts_on = rules && kd_rules && kd_rules->counts && kd_rules->policy == rules->policy;
	u32 previous;

	kd_opened_review(rules);
	previous = kd_open(KD_RIGHTS_MONITOR);
	watch(kd_rules, rules);
	kd_copies_follow_gates();
	/* No CPU may still be acting on an old value of kofferdam_watched. */
	kick_all_cpus_sync();
	store_release(kd_rules, rules);
	/* Readers have interrupts off, so after this IPI no CPU has the old rules. */
	kick_all_cpus_sync();
	if (rules && rules->evaluations && !counts_on)
		memset(rules->evaluations, 0, KD_MAX_TESTS * sizeof(*rules->evaluations));
	watch(rules, NULL);
	kd_copies_follow_gates();
	kd_targets_forget();
	kd_quarantine_review();
	kd_heap_review();
	kofferdam_close(previous);
}

static void build_rules(struct update *update, struct kd_policy *policy, struct kd_mode_flags mode)
{
	struct kd_rules *rules = update->rules = &tables[kd_rules == tables];
	u32 previous = kd_open(KD_RIGHTS_MONITOR);

	memset(rules, 0, sizeof(*rules));
	rules->policy = policy;
	rules->audit = mode.audit;
	rules->keys = mode.keys;
	rules->counts = mode.counts;
	rules->evaluations = mode.counts ? kd_evaluation_counters() : NULL;
	kd_for_each(function, policy->functions, policy->functions_end)
		add_function(update, function);
	kd_for_each(row, kd_sgt.modules, kd_sgt.modules_end)
		add_entries(update, row);
	kd_for_each_hook(hook, rules)
		kd_gates_were_used = true;
	kofferdam_close(previous);
}

static int update_rules(struct update *update, struct kd_policy *policy, struct kd_mode_flags mode)
{
	u32 previous = kofferdam_open_code();

	build_rules(update, policy, mode);
	if (!update->error)
		update->error = kd_trace_more(kd_rules, update->rules, update->refusal);
	/* A module that is going must lose its hooks, whatever else fails. */
	if (!update->error || !update->strict)
		publish(update->rules);
	kd_trace_only(kd_rules);
	kofferdam_close(previous);
	return update->strict ? update->error : 0;
}

/* Put a policy in force: all or nothing if `strict`; otherwise status shows the missed rules. */
int kd_rules_set(struct kd_policy *policy, struct kd_mode_flags mode, bool strict, char *refusal)
{
	return update_rules(&(struct update){ .strict = strict, .refusal = refusal }, policy, mode);
}

static int follow(struct update *update)
{
	return update_rules(update, kd_rules->policy, kd_mode_flags_of(kd_rules));
}

/* Update the rules for a module that has been loaded, or has finished its init. */
int kd_rules_add(const union module *module, bool strict, char *refusal)
{
	return follow(&(struct update){ .coming = module, .strict = strict, .refusal = refusal });
}

void kd_rules_remove(const union module *module)
{
	char refusal[KD_REFUSAL_SIZE];

	follow(&(struct update){ .going = module, .refusal = refusal });
}

void kd_rules_clear(void)
{
	u32 previous = kofferdam_open_code();

	publish(NULL);
	kd_doubtful_reset();
	kd_trace_only(NULL);
	kofferdam_close(previous);
}

void kd_rules_status(struct kd_status *status)
{
	const struct kd_policy_header *header = kd_rules->policy->header;
	u32 previous = kofferdam_open_code();

	memcpy(status->policy, header->preamble.identity, KD_IDENTITY_SIZE - 1);
	status->refuses_sensitive = header->preamble.refuses_sensitive;
	status->outside_refuses_doubtful = header->preamble.outside_refuses_doubtful;
	status->unjudged_calls = kd_unjudged_calls();
	status->lost_hooks = kd_rules->lost_hooks;
	kd_for_each_hook(hook, kd_rules)
		status->lost_hooks += !kd_is_hooked(hook);
	kofferdam_close(previous);
}

static enum kd_rule_state state_of(const struct kd_function *function)
{
	ulong index = function - kd_rules->policy->functions, key = kd_rules->keys_of[index];
	u32 previous = kofferdam_open_code();
	bool hooked = key && kd_is_hooked(kd_hook_at(kd_rules, key));

	kofferdam_close(previous);
	if (hooked)
		return KD_IN_FORCE;
	return *function->module && !kd_rules->owners[index] ? KD_WAITING : KD_MISSED;
}

bool kd_get_rule(struct kd_rule *rule)
{
	const struct kd_policy *policy = kd_rules ? kd_rules->policy : NULL;

	if (!policy)
		return false;
	kd_for_each(function, policy->functions, policy->functions_end) {
		const struct kd_test *test = policy->tests + rule->index;

		if (rule->index - function->tests.first >= function->tests.count)
			continue;
		rule->access = kd_access_of(test);
		rule->state = state_of(function);
		rule->line = test->line;
		rule->hits = READ_ONCE(policy->hits[rule->index]);
		rule->evaluations =
			kd_rules->evaluations ? READ_ONCE(kd_rules->evaluations[rule->index]) : 0;
		memcpy(rule->module, function->module, KD_NAME_SIZE);
		memcpy(rule->function, function->name, KD_TEXT_SIZE);
		memcpy(rule->subject, test->subject, KD_NAME_SIZE);
		return true;
	}
	return false;
}

/* Needs no lock: a policy is freed only after each CPU has taken an interrupt without it. */
bool kd_get_summary(struct kd_summary *summary)
{
	ulong flags = irq_save();
	const struct kd_rules *rules = load_acquire(kd_rules);
	const struct kd_policy *policy = rules ? rules->policy : NULL;
	ulong size = policy ? KD_COUNT(policy, summary) * sizeof(*policy->summary) : 0;
	bool found = summary->offset < size;

	if (found) {
		size -= summary->offset;
		summary->size = size < sizeof(summary->text) ? size : sizeof(summary->text);
		memcpy(summary->text, (const char *)policy->summary + summary->offset,
		       summary->size);
		memcpy(summary->policy, policy->header->preamble.identity, KD_IDENTITY_SIZE);
	}
	irq_restore(flags);
	return found;
}
