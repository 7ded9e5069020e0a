// SPDX-License-Identifier: MIT
/* The commands that change what is in force: apply, revert, release and lock. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "ctl.h"

/* How long to wait for tasks to leave gates. One that is just passing through needs far less. */
#define LINGER_MILLISECONDS 3000

static enum status refused(const struct kd_request *request, int error)
{
	return fail(error == ENODEV ? UNSUPPORTED : FAILED, "%.*s", (int)sizeof(request->refusal),
		    *request->refusal ? request->refusal : strerror(error));
}

static enum status read_unlocked_state(struct kd_status *state)
{
	return read_state(state) ?: state->locked ? fail(FAILED, LOCKED) : FINE;
}

static enum status hand_over_policy(const struct bundle *bundle)
{
	int error = insert_module(text("%s/" POLICY ".ko", bundle->folder), "");

	if (error == KD_POLICY_TAKEN)
		return FINE;
	return fail(FAILED, "the gatekeeper did not take the policy: %s" SEE_LOG, strerror(error));
}

static enum status commit(const struct bundle *bundle, const struct kd_status *before,
			  const struct options *options)
{
	const char *identity = json_string_value(bundle_policy(bundle, "identity"));
	struct kd_request request = {
		.mode = options->audit ? KD_AUDIT : KD_ENFORCE,
		.gates_only = bundle->gates_only,
		.software = bundle->software,
		.profile = options->profile,
		.milliseconds = options->milliseconds,
	};
	int error;

	if ((before->mode == KD_OFF || strcmp(FIELD(before->policy), identity)) &&
	    hand_over_policy(bundle))
		return FAILED;
	snprintf(request.policy, sizeof(request.policy), "%s", identity);
	error = ask_monitor(KD_SET_MODE, &request);
	return error ? refused(&request, error) : FINE;
}

/* Call with protection off. Returns whether tasks are still inside gates after a short wait. */
static bool tasks_linger(unsigned int milliseconds)
{
	unsigned long deadline = deadline_after(MIN(milliseconds, LINGER_MILLISECONDS));
	struct kd_request request = { .mode = KD_OFF, .milliseconds = milliseconds };

	while (ask_monitor(KD_SET_MODE, &request) == EINPROGRESS)
		if (!pause_before(deadline))
			return true;
	return false;
}

/* Call with protection off. Returns why the gatekeeper cannot be unloaded, or NULL. */
static const char *remove_gatekeeper(unsigned int milliseconds)
{
	struct kd_status state = {};
	int error;

	if (tasks_linger(milliseconds) && !ask_monitor(KD_GET_STATUS, &state) && state.stuck_hooks)
		return STUCK_HOOKS;
	if (state.lingering)
		return text("until %s%s returned through a gate; run revert again later",
			    FIELD(state.lingering_task),
			    state.lingering > 1 ? text(" and %u more have", state.lingering - 1)
						: " has");
	remove_copies(loaded_copies());
	error = remove_module(GATEKEEPER);
	if (!error || !is_loaded(GATEKEEPER))
		return NULL;
	if (json_array_size(modules_that_are(KD_REWRITTEN)))
		return "while rewritten modules are loaded";
	return text("as the kernel will not unload it (%s); run revert again later",
		    strerror(error));
}

static void print_in_force(const struct bundle *bundle, const struct options *options)
{
	json_t *attached = json_array(), *rules = rules_in_use();
	struct kd_status state;

	read_state(&state);
	if (options->audit)
		puts("Auditing: violations are logged and let through.");
	else if (json_array_size(enforced_by(&state)))
		puts("Protection is on.");
	puts(in_force(&state));
	if (!needs_keys(bundle))
		puts(json_object_size(programs_in_use())
			     ? "Gates-only: this bundle confines programs, and isolates no module."
			     : "Gates-only: this bundle has only checks and blocks, and isolates no module.");
	else if (bundle->gates_only)
		puts("Gates-only: there are no memory keys, so nothing stops a stray write.");
	else if (bundle->software)
		puts("Software checks confine the modules. Code stays readable, and credentials are not sealed.");
	for (struct kd_module row = {}; !ask_monitor(KD_GET_MODULE, &row); row.index++)
		if (row.presence == KD_ATTACHED)
			add_text(attached, "%s%s", FIELD(row.name),
				 row.tasks_inside
					 ? text(" (tasks still inside: %u)", row.tasks_inside)
					 : "");
	print_names("Attached", attached);
	print_names("Loaded, but not confined", modules_that_are(KD_UNCONFINED));
	if (json_array_size(rules))
		puts("Rules:");
	print_rules(rules);
}

enum status command_apply(const struct options *options)
{
	bool had_gatekeeper = is_loaded(GATEKEEPER);
	bool had_kpatch = kpatch_is("enabled") && !kpatch_is("transition");
	/* A short --timeout limits only the apply. A rollback gets the time that it needs. */
	unsigned int undo_milliseconds = MAX(options->milliseconds, 4 * DEFAULT_MILLISECONDS);
	struct bundle bundle = { .gates_only = options->gates_only,
				 .software = options->software,
				 .allow_removal = options->allow_removal };
	enum status status = require_fit(&bundle);
	struct kd_status before;
	const char *stays;
	json_t *removals, *copies = json_array();

	status = status ?: read_unlocked_state(&before);
	if (status)
		return status;
	removals = removals_by_apply(&bundle);
	hold_signals();
	if (!had_gatekeeper)
		status = insert(&bundle, gatekeeper_folder(&bundle), GATEKEEPER, "");
	status = status ?: insert_copies(&bundle, copies);
	/* With no livepatch support there is no kpatch, and the kernel's reads of code fault. */
	if (!status && !bundle.software && !bundle.gates_only && exists(LIVEPATCHES))
		status = insert_kpatch(&bundle, options->milliseconds);
	status = status ?: commit(&bundle, &before, options);
	if (!status) {
		/* remove_kpatch() prints its own failure; the apply has succeeded regardless. */
		if (bundle.gates_only)
			remove_kpatch(options->milliseconds);
		print_in_force(&bundle, options);
		print_removals("Taken away", removals);
		return FINE;
	}
	remove_copies(copies);
	if (!had_kpatch && !bundle.gates_only && remove_kpatch(undo_milliseconds))
		return status;
	if (!had_gatekeeper && (stays = remove_gatekeeper(undo_milliseconds)))
		fail(status, "the gatekeeper stays, idle, %s", stays);
	return status;
}

enum status command_revert(const struct options *options)
{
	struct kd_request request = { .mode = KD_OFF, .milliseconds = options->milliseconds };
	struct kd_status state;
	enum status status = read_unlocked_state(&state);
	const char *stays;
	int error;

	if (status)
		return status;
	if (!is_loaded(GATEKEEPER)) {
		puts("Protection was not on.");
		return FINE;
	}
	hold_signals();
	error = ask_monitor(KD_SET_MODE, &request);
	if (error && error != EINPROGRESS)
		return refused(&request, error);
	status = remove_kpatch(options->milliseconds);
	if (!status && (stays = remove_gatekeeper(options->milliseconds)))
		printf("Protection is off. The gatekeeper stays, idle, %s.\n", stays);
	else
		puts("Protection is off.");
	return status;
}

/* As in module names, - matches _. An exact match wins, since a policy may use both spellings. */
static enum status find_compartment(const char *wanted, struct kd_name *found)
{
	json_t *names = json_array();

	for (struct kd_module row = {}; !ask_monitor(KD_GET_MODULE, &row); row.index++) {
		const char *name = FIELD(row.compartment);

		if (!strcmp(name, wanted) ||
		    (!*found->name && !strcmp(with_underscores(name), with_underscores(wanted))))
			memcpy(found->name, row.compartment, sizeof(found->name));
		if (!has_text(names, name))
			add_text(names, "%s", name);
	}
	if (*found->name)
		return FINE;
	return fail(UNUSABLE, "no compartment %s; those in force are: %s", wanted,
		    json_array_size(names) ? joined(names) : "none");
}

enum status command_release(const struct options *options)
{
	struct kd_name compartment = {};
	struct kd_status state;
	enum status status = read_unlocked_state(&state);
	int error;

	if (!status && state.mode == KD_OFF)
		return fail(FAILED, "protection is off, so nothing is in quarantine");
	status = status ?: find_compartment(options->operands[0], &compartment);
	if (status)
		return status;
	error = ask_monitor(KD_RELEASE, &compartment);
	if (error == EROFS)
		return fail(FAILED, LOCKED);
	if (error && error != EALREADY)
		return no_answer(error);
	printf("%s %s.\n", FIELD(compartment.name),
	       error ? "was not in quarantine" : "is released from quarantine");
	return FINE;
}

enum status command_lock(const struct options *options __attribute__((unused)))
{
	struct kd_request request = {};
	struct kd_status state;
	enum status status = read_state(&state);
	int error;

	if (status)
		return status;
	if (!state.locked && state.mode == KD_OFF)
		return fail(
			FAILED,
			"protection is off, so there is nothing to lock; run kofferdam-ctl apply first");
	if (!state.locked && (error = ask_monitor(KD_LOCK, &request)))
		return refused(&request, error);
	printf("Locked%s: no apply, release or revert until a reboot.\n",
	       state.mode == KD_AUDIT ? " in audit mode, which blocks nothing" : "");
	return FINE;
}
