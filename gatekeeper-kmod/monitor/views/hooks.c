// SPDX-License-Identifier: GPL-2.0
/*
 * Hook the entries of the functions that views check. As with call rules, whatever the old or the
 * new policy needs is hooked before the one store that switches policies.
 */
#include "x86/insn.h"
#include "tables/functions.h"
#include "pks/rights.h"
#include "unwind/labels.h"
#include "rules/tracing.h"
#include "views/views.h"

static union ftrace_ops ops __core_writes;
/* Each function's site as an offset from _stext, or 0. `ops` is registered while any is hooked. */
static u32 hooked[KD_FUNCTIONS], hooked_count;
/* How many functions the policy in force would check, but something else has patched. */
static u32 missed;
static ulong batch[KD_FUNCTIONS] __core_writes;

/* Any context. Runs after a livepatch's callback, and after a BPF trampoline has been asked for. */
static void on_shared_site(ulong site, ulong parent, union ftrace_ops *own __unused,
			   struct pt_regs *regs)
{
	ulong instead;

	/* While a site is being changed, it can lead to a caller that saves fewer registers. */
	if (!READ_ONCE(kd_view_state_of(current_task())->tag) || !regs || !regs->cs)
		return;
	if ((instead = kd_view_enter(site, (ulong *)regs->sp, parent))) {
		regs->ip = instead;
		regs->orig_ax = 0;
	}
}

static bool has_programs(const struct kd_policy *policy)
{
	return policy && KD_COUNT(policy, programs);
}

/* An audit checks all functions, even those listed as unchecked. */
static bool is_wanted(const struct kd_policy *policy, bool audit, u32 function)
{
	return has_programs(policy) && policy->nodes[function].site &&
	       (audit || !(policy->nodes[function].traits & KD_NODE_UNCHECKED));
}

static bool is_in_force(u32 function)
{
	return kd_rules && is_wanted(kd_rules->policy, kd_rules->audit, function);
}

bool kd_view_is_checked(u32 function)
{
	return hooked[function] && is_in_force(function);
}

static void note(const ulong *sites, u32 count, bool is_hooked)
{
	u32 previous = kd_open(KD_RIGHTS_MONITOR);

	kd_for_each(site, sites, sites + count)
		hooked[kd_function_at(*site)] = is_hooked ? *site - (ulong)_stext : 0;
	hooked_count += is_hooked ? count : -count;
	kofferdam_close(previous);
}

static int hook_more(const struct kd_policy *policy, bool audit)
{
	u32 count = 0;
	int error;

	for (u32 function = 0; function < KD_FUNCTIONS; function++) {
		ulong site = (ulong)_stext + policy->nodes[function].site;

		if (!hooked[function] && is_wanted(policy, audit, function) &&
		    kd_can_hook(site + BRANCH_SIZE, false))
			batch[count++] = site;
		kd_yield();
	}
	if (!count)
		return 0;
	if (!hooked_count)
		kd_ops_init(&ops, on_shared_site, kd_view_from_site);
	error = ftrace_set_filter_ips(&ops, batch, count, false, false);
	if (!error && !hooked_count)
		error = kd_ops_register(&ops);
	if (!error)
		note(batch, count, true);
	else if (!hooked_count)
		ftrace_free_filter(&ops);
	return error;
}

/* Whether or not this works, kd_views_settle() must follow. */
int kd_views_prepare(const struct kd_policy *policy, bool audit, char *refusal)
{
	u32 previous;
	int error;

	if (!has_programs(policy))
		return 0;
	if (kd_tracks_call_depth()) {
		snprintf(refusal, KD_REFUSAL_SIZE,
			 "views do not work with call depth tracking; boot without retbleed=stuff");
		return -ENODEV;
	}
	if (audit && kd_profile_init()) {
		snprintf(refusal, KD_REFUSAL_SIZE, "there is not enough memory for a profile");
		return -ENOMEM;
	}
	previous = kofferdam_open_code();
	error = kd_view_states_start(policy, refusal);
	if (!error && (error = hook_more(policy, audit)))
		snprintf(refusal, KD_REFUSAL_SIZE,
			 "ftrace refuses the views' hooks (error %d); is kernel.ftrace_enabled 1?",
			 -error);
	kofferdam_close(previous);
	return error ? -EBUSY : 0;
}

/*
 * A site that something has overwritten stays hooked, or ftrace would shut down over it. So does a
 * function with a return that could not be restored, since its entry hook clears stale frames.
 */
static void unhook_the_rest(void)
{
	u32 count = 0, next = 0;

	for (u32 function = 0; function < KD_FUNCTIONS; function++) {
		ulong site = (ulong)_stext + hooked[function];

		if (hooked[function] && !is_in_force(function) && !kd_site_is_overwritten(site) &&
		    !kd_has_patched_return(function, &next))
			batch[count++] = site;
		kd_yield();
	}
	if (!count)
		return;
	/* An empty filter would mean every function. */
	if (count < hooked_count) {
		if (ftrace_set_filter_ips(&ops, batch, count, true, false))
			return;
	} else if (!kd_ops_unregister(&ops)) {
		return;
	}
	note(batch, count, false);
}

/* Make the hooks match the rules in force. A return is checked only if its function's entry is. */
void kd_views_settle(void)
{
	u32 previous = kofferdam_open_code(), count = 0;

	if (hooked_count) {
		kd_returns_follow(kd_view_is_checked, false);
		unhook_the_rest();
		kd_returns_follow(kd_view_is_checked, true);
	}
	for (u32 function = 0; function < KD_FUNCTIONS; function++)
		count += !hooked[function] && is_in_force(function);
	kd_set(missed, count);
	kd_view_states_follow();
	kofferdam_close(previous);
}

/* With no rules in force: how many hooks and returns may still lead to the gatekeeper. */
u32 kd_views_stuck(void)
{
	return hooked_count + kd_returns_patched();
}

void kd_views_status(struct kd_status *status)
{
	u32 previous = kofferdam_open_code();

	status->lost_hooks += missed;
	for (u32 function = 0; function < KD_FUNCTIONS; function++) {
		ulong key = (ulong)_stext + hooked[function] + BRANCH_SIZE;

		if (!kd_view_is_checked(function))
			status->unchecked_functions += is_wanted(kd_rules->policy, true, function);
		else if (kd_site_leads_to(key, kd_view_from_site))
			status->checked_functions++;
		else
			status->lost_hooks++;
	}
	status->checked_returns = kd_returns_patched();
	kofferdam_close(previous);
}
