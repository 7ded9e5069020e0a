// SPDX-License-Identifier: GPL-2.0
/*
 * Judge a call of a hooked function, and its result. This runs in any context and with any rights,
 * and with interrupts off for as long as it looks at the rules.
 */
#include "kernel/arguments.h"
#include "pks/cpu.h"
#include "pks/domain.h"
#include "state/loaded.h"
#include "events/ring.h"
#include "report/observe.h"
#include "report/violations.h"
#include "rules/rules.h"

struct hooked {
	const struct kd_rules *rules;
	const struct kd_hook *hook;
	struct kd_call *call;
};

enum kd_access kd_access_of(const struct kd_test *test)
{
	if (test->kind == KD_TEST_BLOCK)
		return KD_BLOCK;
	return test->kind == KD_TEST_RESULT ? KD_RETURN : KD_ARGUMENT;
}

static ulong *argument(struct kd_call *call, u32 position)
{
	return position < KD_REGISTER_ARGUMENTS ? &call->arguments[position]
						: &call->slots[position - KD_REGISTER_ARGUMENTS];
}

static void copy_slots(struct kd_call *call, u32 count)
{
	if (count)
		kd_copy_slots(call->slots, call->stack,
			      count < KD_MAX_SLOTS ? count : KD_MAX_SLOTS);
}

/* Copy a variadic call's stack arguments, including one that a check has replaced in the frame. */
void kd_call_widen(ulong *slots, const struct kd_call *call)
{
	kd_copy_slots(slots, call->stack, KD_VARIADIC_SLOTS);
	if (within((ulong)call->replaced, call->slots, call->slots + KD_MAX_SLOTS))
		slots[call->replaced - call->slots] = *call->replaced;
}

/* Follow the test's pointers from `value` to its number. On failure, `value` is the bad address. */
static bool read_number(const struct kd_test *test, u64 *value)
{
	u32 unused_bits = 64 - (test->bits ?: 8 * test->size);

	for (u32 i = 0; i < test->depth; i++) {
		u64 next = 0;

		*value += test->offsets[i];
		if (copy_from_kernel_nofault(&next, (void *)*value,
					     i + 1 < test->depth ? sizeof(next) : test->size))
			return false;
		*value = next;
	}
	if (test->big_endian)
		*value = __builtin_bswap64(*value) >> (64 - 8 * test->size);
	*value = *value >> test->shift << unused_bits;
	*value = test->is_signed ? (u64)((long)*value >> unused_bits) : *value >> unused_bits;
	return true;
}

static bool allows(const struct kd_policy *policy, const struct kd_test *test, u64 number)
{
	if (test->kind == KD_TEST_BLOCK || number & test->forbidden)
		return false;
	/* This holds for a signed range too, which merely wraps round. */
	kd_for_each_row(range, policy->ranges, test->ranges)
		if (number - range->low <= range->high - range->low)
			return true;
	return !test->ranges.count;
}

static void report(const struct hooked *at, const struct kd_test *test, enum kd_access access,
		   u64 value)
{
	const struct kd_sgt_module *module = at->hook->module;
	const struct kd_function *function = at->hook->function;
	struct kd_policy *policy = at->rules->policy;

	if (kd_is_reporting())
		return;
	kd_report(&(struct kd_violation){
		.domain = kd_domain_of(module),
		.key = module ? kd_compartment_of(module)->key : KD_KEY_CORE,
		.source = at->call->return_address,
		.address = value,
		.target = test ? function->name : kd_sgt.pool + at->hook->entry->name,
		.target_module = module ? module->name : function->module,
		.test = test,
		.hits = test ? &policy->hits[test - policy->tests] : NULL,
		.subject = at->hook->key,
		.access = access,
		.action = at->rules->audit ? KD_LOGGED : KD_BLOCKED,
	});
}

/* Does the test refuse the call? If so, the call's substitute result has been set. */
static bool fails(const struct hooked *at, const struct kd_test *test, u64 value, bool readable)
{
	/*
	 * While reporting, skip rules on vmlinux, which the report needs. Rules on a module, such
	 * as a console's driver, still hold.
	 */
	if (kd_is_reporting() && !*at->hook->function->module)
		return false;
	kd_count_evaluation(at->rules, test);
	readable = readable && read_number(test, &value);
	if (readable && allows(at->rules->policy, test, value))
		return false;
	report(at, test, readable ? kd_access_of(test) : KD_UNREADABLE,
	       test->kind == KD_TEST_BLOCK ? 0 : value);
	if (!at->rules->audit)
		at->call->ax = test->otherwise;
	return !at->rules->audit;
}

static u32 check_arguments(const struct hooked *at)
{
	const struct kd_function *function = at->hook->function;
	struct kd_call *call = at->call;
	ulong *copied = function->copy_size ? argument(call, function->copy_position) : NULL;
	bool has_copy = copied &&
			!copy_from_kernel_nofault(call->copy, (void *)*copied, function->copy_size);
	bool wrap = function->probed || has_copy;

	kd_for_each_row(test, at->rules->policy->tests, function->tests) {
		ulong *value = argument(call, test->position);
		bool from_copy = value == copied && test->depth;

		if (test->kind == KD_TEST_RESULT)
			wrap = true;
		else if (fails(at, test, from_copy && has_copy ? (ulong)call->copy : *value,
			       !from_copy || has_copy))
			return KD_CALL_REFUSE;
	}
	if (has_copy) {
		call->replaced = copied;
		call->original = *copied;
		*copied = (ulong)call->copy;
	}
	call->at_probe = function->probed ? call : NULL;
	return wrap ? KD_CALL_WRAP : KD_CALL_PASS;
}

/* Does a quarantine refuse this entry? Calls within the compartment go on, so they can finish. */
static bool is_shut_out(const struct hooked *at)
{
	const struct kd_sgt_module *module = at->hook->module, *caller;
	const struct kd_sgt_gate *gate;

	if (!kd_is_quarantined(module->compartment) || at->rules->audit ||
	    !kd_policy_fails(at->rules->policy, at->hook->entry))
		return false;
	caller = kd_module_at(at->call->return_address);
	if (!caller || caller->compartment != module->compartment)
		return true;
	gate = kd_gate_at(caller, at->call->return_address);
	return gate && gate->kind == KD_GATE_ENTRY;
}

/* `entering` receives the rights to take, if the call enters an attached module. */
static u32 judge(const struct hooked *at, u32 *entering)
{
	const struct kd_hook *hook = at->hook;
	u32 verdict = KD_CALL_PASS, own;

	if (hook->entry) {
		if (at->rules->counts)
			kd_observe_entry(hook, at->call);
		if (is_shut_out(at)) {
			report(at, NULL, KD_ENTRY, 0);
			at->call->ax = -EIO;
			return KD_CALL_REFUSE;
		}
		copy_slots(at->call, hook->entry->slots);
		at->call->is_wide = hook->entry->slots > KD_MAX_SLOTS;
	}
	if (hook->function) {
		copy_slots(at->call, hook->function->slots);
		/* In a policy, KD_MAX_SLOTS means that only the caller knows the count. */
		at->call->is_wide |= hook->function->slots == KD_MAX_SLOTS;
		verdict = check_arguments(at);
	}
	if (verdict == KD_CALL_REFUSE || !hook->entry || !kd_is_armed() ||
	    kd_is_always_checked(hook->module) || kd_loaded(hook->module)->presence != KD_ATTACHED)
		return verdict;
	own = kd_rights_of(hook->module);
	if ((u32)kd_this_cpu->cur_domain == own)
		return verdict;
	*entering = own;
	/* A thread may run for ever, and a frame of ours would keep the gatekeeper loaded. */
	return verdict == KD_CALL_PASS && in_thread_start(at->call->return_address) ? verdict
										    : KD_CALL_ENTER;
}

static bool find_hook(struct hooked *at)
{
	at->rules = load_acquire(kd_rules);
	at->hook = kd_hook_at(at->rules, at->call->key);
	return at->hook;
}

u32 kd_call_begin(struct kd_call *call)
{
	ulong flags = irq_save();
	struct hooked at = { .call = call };
	u32 verdict, entering = 0;

	call->rights = 0;
	call->replaced = NULL;
	call->at_probe = NULL;
	call->is_wide = false;
	verdict = find_hook(&at) ? judge(&at, &entering) : KD_CALL_PASS;
	if (entering) {
		call->rights = (u32)kd_this_cpu->cur_domain;
		kd_switch_rights(entering);
	}
	irq_restore(flags);
	return verdict;
}

void kd_call_end(struct kd_call *call)
{
	ulong flags = irq_save();
	struct hooked at = { .call = call };

	call->at_probe = NULL;
	if (call->replaced)
		*call->replaced = call->original;
	/* As in a gate: the compartment could forge the saved rights, so never the monitor's. */
	if (call->rights)
		kd_switch_rights(call->rights & KD_WRITE_DISABLE(KD_KEY_MONITOR) ? call->rights
										 : KD_RIGHTS_CORE);
	if (find_hook(&at) && at.hook->function)
		kd_for_each_row(test, at.rules->policy->tests, at.hook->function->tests)
			if (test->kind == KD_TEST_RESULT && fails(&at, test, call->ax, true))
				break;
	irq_restore(flags);
}
