// SPDX-License-Identifier: GPL-2.0
/*
 * The order in which protection goes on, changes and goes off. It has three layers: the patches
 * that keys need, attached modules and rules, and the keys on pages. Software checks use the
 * same keys as a record of owners, with fewer patches and no PKS. All of this needs kd_lock.
 */
#include "kernel/sleepers.h"
#include "pks/filter.h"
#include "pks/pages.h"
#include "pks/strict/level.h"
#include "state/state.h"
#include "events/ring.h"
#include "text/adapt.h"
#include "heap/heap.h"
#include "pgtable/pgtable.h"
#include "judge/judge.h"
#include "rewrite/rewrite.h"
#include "copies/copies.h"
#include "rules/rules.h"
#include "software/software.h"
#include "main/life_cycle.h"
#include "main/main.h"
#include "main/policy_store.h"

#define STEP_DOWN_MILLISECONDS 5000

/* The gatekeeper holds a reference to itself. */
static bool pinned;
/* Keys were switched off by kd_step_down(), and not by a request. */
static bool stepped_down;
static u32 kpatch_state;
static const struct kd_sites copy_sites = { kd_copy_sites, kd_copy_sites_end,
					    .flags = KD_PATCH_FOR_COPIES };

static int refuse(int error, char *refusal, const char *why)
{
	snprintf(refusal, KD_REFUSAL_SIZE, "%s", why);
	return error;
}

static int explain(int error, char *refusal)
{
	if (error == -EBUSY)
		refuse(error, refusal,
		       "a kprobe or another patch is on code that the monitor patches; remove it");
	else if (error == -ENOMEM)
		refuse(error, refusal, "there is not enough memory; free some and try again");
	return error;
}

/* For the step `start`, which waits for tasks that called an allocator before it was hooked. */
static int explain_start(int error, char *refusal)
{
	if (error == -EAGAIN)
		snprintf(
			refusal, KD_REFUSAL_SIZE,
			"the task %s stays inside an allocation that began before apply; try again, or end it",
			kd_awaited_task);
	return explain(error, refusal);
}

static void adapt_code(bool on)
{
	if (!KD_PKS)
		return;
	kd_trampolines_adapt(on);
	kd_verw_in_modules(on);
	kd_realmode_hide(on);
}

static const struct kd_sites *sites_for(bool software)
{
	static const struct kd_sites with_pks = { kd_sites, kd_sites_end, .is_for_pks = true };
	static const struct kd_sites without = { kd_software_sites, kd_software_sites_end, false,
						 0 };

	return KD_PKS && !software ? &with_pks : &without;
}

static int arm(bool software, u32 milliseconds, char *refusal)
{
	int error = kd_sites_patch(sites_for(software), milliseconds, refusal);

	if (error)
		return explain(error, refusal);
	kd_software = kd_copies_all = software;
	if (software || KD_SOFTWARE_COMPARTMENTS)
		kd_filter_start();
	kd_run(arm);
	kd_keyed = true;
	kd_key_failures = 0;
	if (!software) {
		WRITE_ONCE(kofferdam_core, KD_RIGHTS_CORE);
		WRITE_ONCE(kofferdam_armed, KD_RIGHTS_OPEN);
	}
	/* Wait for whoever passed a call before it was hooked, or found the monitor disarmed. */
	synchronize_rcu_tasks();
	if (!software)
		adapt_code(true);
	return 0;
}

/* Do PKS or software checks enforce the keys? They do not after a revert that failed halfway. */
static bool is_enforced(void)
{
	return kd_is_armed() || kd_filter_on;
}

/* synchronize_rcu_tasks() waits for every task that was preempted in the middle of a gate. */
static void stop_lowering_rights(void)
{
	WRITE_ONCE(kd_enforcing, false);
	WRITE_ONCE(kofferdam_armed, KD_DISARMED);
	WRITE_ONCE(kofferdam_core, KD_DISARMED);
	/* After this nothing lowers rights, */
	synchronize_rcu_tasks();
	/* after an interrupt every CPU has the core's, */
	kick_all_cpus_sync();
	/* and after this nothing is left that could write the current domain. */
	synchronize_rcu_tasks();
	adapt_code(false);
}

/* Keys come off first, so that from then on it does not matter which rights a task has. */
static int disarm(void)
{
	int error;

	kd_run(stop);
	if ((error = kd_pages_unkey()))
		return error;
	kd_run(dissolve);
	if (kd_filter_on)
		kd_filter_stop();
	if (KD_PKS && !kd_software)
		stop_lowering_rights();
	error = kd_sites_restore(sites_for(kd_software));
	if (error)
		return error;
	kd_sleepers_await();
	kd_keyed = kd_software = false;
	return 0;
}

static void set_enforcing(bool enforcing)
{
	/* A guard that has let a value through must not take it for a bypass. */
	if (enforcing && !kd_enforcing)
		synchronize_rcu_tasks();
	kd_set(kd_enforcing, enforcing);
}

static void count_patches(struct kd_status *status, bool of_modules)
{
	u32 previous = kofferdam_open_code();

	mutex_lock(&text_mutex);
	kd_patches_status(status);
	if (of_modules)
		kd_run(patch_status, status);
	mutex_unlock(&text_mutex);
	kofferdam_close(previous);
}

/* Can the patches be undone? Even a disarmed kprobe on one would later put our bytes back. */
static bool can_restore(bool modules_too)
{
	struct kd_status status = {};

	count_patches(&status, modules_too);
	return !status.changed_sites && !status.probed_sites;
}

static u32 stuck_hooks(void)
{
	u32 count = 0;

	kd_for_each_call(call, stuck_hooks)
		count += (*call)();
	return count;
}

static int unpin(char *refusal)
{
	struct kd_search search = {};
	int error;

	if (stuck_hooks())
		return refuse(-EINPROGRESS, refusal, "ftrace cannot take a hook out");
	if (kd_gates_were_used) {
		kd_wake_lingering();
		/* Wait for tasks between ftrace and the wrapper, and for exiting ones. */
		synchronize_rcu_tasks();
		kd_find_lingering(&search);
	}
	if (search.count) {
		snprintf(refusal, KD_REFUSAL_SIZE, "the task %s has yet to return through a gate",
			 search.first);
		return -EINPROGRESS;
	}
	kd_gates_were_used = false;
	if ((error = kd_copies_stop(&copy_sites)))
		return explain(error, refusal);
	if (pinned)
		module_put(&__this_module);
	pinned = false;
	return 0;
}

static int switch_off(char *refusal)
{
	int error = can_restore(true) ? 0 : -EBUSY;

	if (!error && kd_keyed)
		error = disarm();
	/* The rules stay until nothing can fail, so that a revert that fails leaves them. */
	if (!error)
		error = kd_detach_all();
	if (error)
		return explain(error, refusal);
	kd_copies_all = false;
	kd_rules_clear();
	kd_run(settle);
	stepped_down = false;
	return unpin(refusal);
}

/* Why a request cannot have the way of enforcing that it asks for, or NULL. */
static const char *cannot_change_way(const struct kd_request *request)
{
	bool is_other = kd_keyed && kd_software != !!request->software;

	if (request->gates_only)
		return NULL;
	kd_for_each(row, kd_sgt.modules, kd_sgt.modules_end) {
		if (request->software && (row->is_built_in || kd_has_strict_level(row)))
			return "software checks cannot confine built-in code or a strict compartment";
		is_other |= request->software ? kd_loaded(row)->presence == KD_ATTACHED &&
							!kd_copy_in_use(row)
					      : kd_copy_in_use(row) && !kd_is_always_checked(row);
	}
	if (!request->software && !KD_PKS)
		return "this gatekeeper was loaded for software checks; to use keys, revert with the rewritten modules unloaded";
	if (request->software && KD_SEALS_TABLES)
		return "software checks cannot seal page tables";
	return is_other ? "to change to or from software checks, revert first" : NULL;
}

static int check_fit(const struct kd_request *request, char *refusal)
{
	bool keys = !request->gates_only, pks = keys && !request->software;
	const char *unfit = kd_cpu_unfit(pks && !kd_keyed), *stuck = cannot_change_way(request);

	if (!unfit && keys && (!pks || KD_SOFTWARE_COMPARTMENTS))
		unfit = kd_cpu_unfit_for_software();
	if (stuck)
		return refuse(-EBUSY, refusal, stuck);
	if (kd_keyed && (!is_enforced() || kd_key_failures || kd_strict_is_missing()))
		return refuse(-EBUSY, refusal, "protection is only partly on; revert first");
	if (unfit)
		return refuse(-ENODEV, refusal, unfit);
	if (pks && !kd_keyed && kd_try(refuse_keys, refusal))
		return -EBUSY;
	if (keys && kd_livepatches_refuse(!pks, refusal))
		return -EBUSY;
	return kd_keyed && !keys && !can_restore(false) ? explain(-EBUSY, refusal) : 0;
}

static int adopt_unkeyed_tables(void)
{
	struct kd_tables tables;

	return kd_pgtables_check(&tables) ?: tables.unkeyed ? kd_pgtables_adopt() : 0;
}

/* Trusted modules are known by the rules, so those come before the keys. */
static int go_forward(const struct kd_request *request, struct kd_policy *policy, char *refusal)
{
	bool audit = request->mode == KD_AUDIT, keys = !request->gates_only, had_keys = kd_keyed;
	struct kd_mode_flags flags = { audit, keys, .counts = audit || request->profile };
	int error = flags.counts ? explain(kd_try(start_counting), refusal) : 0;

	kd_livepatches_review();
	if (!error && ((keys && request->software) || KD_SOFTWARE_COMPARTMENTS))
		error = explain(kd_copies_start(&copy_sites, request->milliseconds, refusal),
				refusal);
	if (!error && keys && !had_keys)
		error = arm(request->software, request->milliseconds, refusal);
	if (error || (error = kd_modules_attach(request->milliseconds, refusal)))
		return error;
	if (KD_PKS && keys)
		kd_rewrite_all();
	if (KD_PKS && keys && !audit && !kd_software && kd_outside_refuses(policy, refusal))
		return -EBUSY;
	if ((error = kd_try(prepare_rules, policy, audit, refusal)))
		return error;
	if (audit)
		set_enforcing(false);
	if ((error = kd_rules_set(policy, flags, true, refusal)))
		return error;
	/* A module that runs its copy goes on doing so, and passes every test of the filter. */
	if (!keys)
		return had_keys ? explain(disarm(), refusal) : 0;
	set_enforcing(!audit && !kd_software);
	kd_run(review);
	if (!had_keys)
		return explain_start(kd_try(start), refusal);
	/* Protect any module that has only now been attached. */
	kd_modules_key();
	kd_heap_follow();
	return explain(kd_seals_follow() ?: adopt_unkeyed_tables(), refusal);
}

static int apply(const struct kd_request *request, struct kd_policy *policy, char *refusal)
{
	struct kd_policy *before = kd_rules ? kd_rules->policy : NULL;
	struct kd_mode_flags was = before ? kd_mode_flags_of(kd_rules) : (struct kd_mode_flags){};
	bool had_keys = was.keys = kd_keyed;
	int error = check_fit(request, refusal);
	char unused[KD_REFUSAL_SIZE];

	if (error)
		return error;
	if (!pinned && !try_module_get(&__this_module))
		return refuse(-ENODEV, refusal, "the gatekeeper is being unloaded");
	kd_set(pinned, true);
	if (!(error = go_forward(request, policy, refusal))) {
		kd_run(settle);
		kd_set(stepped_down, false);
		return 0;
	}
	if (!before) {
		switch_off(unused);
		return error;
	}
	if (kd_keyed && !had_keys)
		disarm();
	/* A module that has been attached meanwhile stays so, and needs its hooks and its key. */
	kd_rules_set(before, was, false, unused);
	kd_run(settle);
	if (is_enforced()) {
		kd_modules_key();
		kd_seals_follow();
	}
	set_enforcing(kd_is_armed() && !kd_rules->audit);
	return error;
}

int kd_request(struct kd_request *request)
{
	struct kd_policy *policy = kd_policy_named(request->policy);

	if (kd_locked)
		return refuse(-EROFS, request->refusal, "the state is locked until a reboot");
	if (request->mode == KD_OFF)
		return switch_off(request->refusal);
	if (request->mode > KD_ENFORCE || !policy)
		return refuse(-EINVAL, request->refusal,
			      "the gatekeeper has no such policy or mode");
	return apply(request, policy, request->refusal);
}

/* Give up the keys, and keep the rules. */
int kd_step_down(char *refusal)
{
	int error;

	if (kd_locked)
		return refuse(-EROFS, refusal, "the state is locked");
	if (!kd_rules)
		return switch_off(refusal);
	error = apply(&(struct kd_request){ .mode = kd_rules->audit ? KD_AUDIT : KD_ENFORCE,
					    .gates_only = true,
					    .milliseconds = STEP_DOWN_MILLISECONDS,
					    .profile = kd_rules->counts },
		      kd_rules->policy, refusal);
	if (!error)
		stepped_down = true;
	return error;
}

int kd_lock_state(char *refusal)
{
	if (!kd_rules)
		return refuse(-EINVAL, refusal, "protection is off, so there is nothing to lock");
	if (!kd_locked)
		kd_notice("the state is locked until a reboot");
	kd_set(kd_locked, true);
	return 0;
}

static void describe_keys(struct kd_status *status)
{
	status->software = kd_software;
	status->filter_is_off = kd_software && !kd_filter_on;
	kd_cpu_status(status);
	/* A revert that failed halfway has taken the keys off already. */
	if (!kd_is_armed())
		status->cpus_with_keys = 0;
	status->unkeyed_code_pages = kd_pages_unkeyed_code();
	kd_run(key_status, status);
	status->has_pti = kd_has_pti && !kd_software;
	status->lacks_vmap_hook = !KD_HOOKS_VMAP;
	status->seals_tables = KD_SEALS_TABLES;
#if KD_HAS_KEXEC_PAGE
	extern const void *kexec_image, *kexec_crash_image;

	status->has_kexec_page =
		!kd_software && (READ_ONCE(kexec_image) || READ_ONCE(kexec_crash_image));
#endif
	status->key_failures = READ_ONCE(kd_key_failures);
}

void kd_status(struct kd_status *status)
{
	struct kd_search search;

	*status = (struct kd_status){
		.kpatch = READ_ONCE(kpatch_state),
		.stepped_down = stepped_down,
		.locked = kd_locked,
	};
	kd_run(status, status);
	count_patches(status, true);
	if (kd_keyed)
		describe_keys(status);
	if (kd_rules) {
		status->mode = kd_rules->audit ? KD_AUDIT : KD_ENFORCE;
		status->gates_only = !kd_rules->keys;
		status->profile = kd_rules->counts;
		/* A revert that failed after the keys had come off. */
		if (kd_rules->keys && !kd_keyed)
			status->cpus = 1;
		kd_run(rule_status, status);
	} else if (kd_gates_were_used || stuck_hooks()) {
		kd_peek_lingering(&search);
		status->stuck_hooks = stuck_hooks();
		status->lingering = search.count;
		memcpy(status->lingering_task, search.first, KD_NAME_SIZE);
	}
}

/* Without the kpatch, the kernel's own reads of code take the slow way, through faults. */
void kofferdam_kpatch_changed(enum kd_kpatch state)
{
	kd_set(kpatch_state, state);
	if (state != KD_KPATCH_ENABLED && kd_is_armed())
		kd_notice(
			"the runtime kpatch was %s; protection is whole, and patching code is slower",
			state == KD_KPATCH_REPLACED ? "replaced" : "removed");
}
