// SPDX-License-Identifier: MIT
/* The guarantees, problems and notes in status. docs/reference/security.md has the details. */
#include <string.h>

#include "ctl.h"

#define FINISH_OR_CLEAR "run apply to switch protection on, or revert to clear it"
#define SEALED_TABLES \
	"every write to a page table is checked, except in a few kernel functions that clear, copy or write-protect entries in bulk"
#define IN_SOFTWARE \
	"these run with the core's rights and software checks, which cover only their own instructions and their calls of memcpy and the like, and which a hijacked module can skip"
#define OPEN_CREDS \
	"the listed variables are sealed; credentials are not, nor is the state that security modules keep in the heap"

/*
 * invariants.json describes each invariant at its strongest; `kofferdam report` reads it too. A row
 * has a title, traits (what the invariant depends on) and a shortfall (where it does not hold). A
 * reporting_shortfall, if present, is shown instead unless all doubtful accesses are refused.
 * With software checks, a row is off if it has a why_not_in_software, and a software_shortfall
 * replaces the others.
 */
extern const char invariants_json[];

static bool has_trait(const json_t *item, const char *trait)
{
	return has_text(json_object_get(item, "traits"), trait);
}

bool uses_keys(const struct kd_status *state)
{
	return state->mode != KD_OFF && !state->gates_only && !state->software;
}

static bool has_compartments(void)
{
	return !ask_monitor(KD_GET_MODULE, &(struct kd_module){});
}

static const char *why_off(const struct kd_status *state, const json_t *item, bool seals_creds)
{
	if (has_trait(item, "views") && !json_object_size(programs_in_use()))
		return "programs are not confined";
	if (state->mode == KD_OFF)
		return "protection is off";
	if (state->mode == KD_AUDIT)
		return "violations are only logged";
	if (has_trait(item, "views"))
		return NULL;
	if (uses_software(state) && state->filter_is_off)
		return "a revert has failed halfway";
	if (uses_software(state))
		return json_string_value(json_object_get(item, "why_not_in_software"));
	if (uses_keys(state) && has_trait(item, "seals") && !seals_creds &&
	    !json_array_size(seals_in_use()))
		return "the policy leaves neither credentials nor a variable sealed";
	if (uses_keys(state))
		return state->cpus == state->cpus_with_keys ? NULL
							    : "not every CPU enforces the keys";
	if (has_trait(item, "needs_keys"))
		return has_compartments()		     ? "gates-only: there are no keys"
		       : json_object_size(programs_in_use()) ? "no module is isolated"
							     : "only checks and blocks are applied";
	if (has_trait(item, "rules") && !has_compartments() && !json_array_size(rules_in_use()))
		return "no module is isolated, and the policy has no check or block";
	if (has_trait(item, "rules") && !json_array_size(enforced_by(state)))
		return "there are no keys and no rule; a call through a pointer must only lead to a function";
	return NULL;
}

static const char *naming(const char *reason, const char *title, const json_t *names)
{
	return json_array_size(names) ? text("%s; %s: %s", reason, title, joined(names)) : reason;
}

/* Adds to `names` the domains that refuse doubtful accesses. Returns whether all domains do. */
static bool all_refuse(const struct kd_status *state, json_t *names)
{
	bool all = state->outside_refuses_doubtful;

	for (struct kd_module row = {}; !ask_monitor(KD_GET_MODULE, &row); row.index++) {
		all &= !!row.refuses_doubtful;
		if (row.refuses_doubtful && !has_text(names, FIELD(row.compartment)))
			add_text(names, "%s", FIELD(row.compartment));
	}
	if (state->outside_refuses_doubtful)
		add_text(names, "code outside the compartments");
	return all;
}

static const char *why_partial(const struct kd_status *state, const json_t *item, bool seals_creds)
{
	const char *reason = string_at(item, "shortfall");
	const char *reporting = json_string_value(json_object_get(item, "reporting_shortfall"));
	json_t *refusing = json_array();

	if (uses_software(state))
		return naming(
			json_string_value(json_object_get(item, "software_shortfall")) ?: reason,
			"not confined",
			has_trait(item, "unconfined") ? modules_that_are(KD_UNCONFINED) : NULL);
	if (reporting && !all_refuse(state, refusing))
		reason = naming(reporting, "doubtful accesses are refused for", refusing);
	if (!uses_keys(state) && has_trait(item, "rules"))
		reason =
			has_compartments()
				? "call rules, checks and blocks hold, but there are no keys, so a hijacked module can undo them"
				: "only checks and blocks hold; no module is isolated, and there are no keys";
	else if (!uses_keys(state) && !has_trait(item, "views"))
		reason = "a revert leaves the taint flags";
	if (has_trait(item, "tables") && state->seals_tables)
		reason = SEALED_TABLES;
	if (has_trait(item, "seals") && !seals_creds)
		reason = OPEN_CREDS;
	if (has_trait(item, "trusted"))
		reason = naming(reason, "trusted to read and patch code", trusted_in_use());
	if (has_trait(item, "attached"))
		reason = naming(reason, "attached, and so less protected than a rewritten module",
				modules_that_are(KD_ATTACHED));
	if (has_trait(item, "attached"))
		reason = naming(reason, IN_SOFTWARE, checked_compartments(state));
	if (has_trait(item, "unconfined"))
		reason = naming(reason, "not confined", modules_that_are(KD_UNCONFINED));
	return reason;
}

json_t *invariants_of(const struct kd_status *state, bool seals_creds)
{
	json_t *all = json_object(), *invariants = json_loads(invariants_json, 0, NULL), *item;
	const char *name;

	json_object_foreach(invariants, name, item) {
		const char *off = why_off(state, item, seals_creds);

		json_object_set_new(all, name,
				    json_pack("{s:s,s:s,s:s}", "title", string_at(item, "title"),
					      "state", off ? "off" : "partial", "reason",
					      off ?: why_partial(state, item, seals_creds)));
	}
	return all;
}

/* What an attached module lacks against a rewritten one. */
json_t *lacks_of(const struct kd_status *state, const struct kd_module *module)
{
	json_t *lacks = json_array();

	if (module->is_built_in) {
		add_text(
			lacks,
			"its variables share pages, and so a key, with the rest of the kernel's; each write to one costs a page fault");
		add_text(lacks, "what it allocated before apply stays in the general heap");
	} else if (has_software_checks(state, module)) {
		add_text(
			lacks,
			"what it allocated before it was attached, and its buffers for file names, stay in the general heap");
	} else if (uses_keys(state)) {
		add_text(lacks, "its own privileged instructions run unchecked");
		add_text(
			lacks,
			"bytes in its code that could run as a privileged instruction are rewritten only at run time");
		add_text(
			lacks,
			"what it allocated before it was attached, and its buffers for file names, stay in the general heap");
	}
	if (module->ungated_calls)
		add_text(lacks,
			 module->is_built_in
				 ? "%u of its calls are static, short or patched, and have no gate"
				 : "%u of its calls are static calls, which have no gate",
			 module->ungated_calls);
	if (module->unhooked_entries && !module->runs_copy)
		add_text(
			lacks,
			"%u of its %u entries have no ftrace site, and run with their caller's rights",
			module->unhooked_entries, module->entries);
	if (module->tasks_inside)
		add_text(
			lacks,
			"tasks that were inside before, such as %s, stay unconfined until they leave",
			FIELD(module->task_inside));
	if (!module->runs_copy)
		add_text(lacks, "each entry costs an ftrace hook");
	return lacks;
}

static void add_missed(const struct kd_status *state, json_t *problems)
{
	json_t *rules = rules_in_use(), *unconfined = modules_that_are(KD_UNCONFINED), *item;
	size_t i;

	json_array_foreach(rules, i, item)
		if (!strcmp(string_at(item, "state"), "missed"))
			add_text(
				problems,
				"the %s on %s (line %s) is not in force: its module is another build, or its hook has been taken out",
				string_at(item, "kind"), string_at(item, "function"),
				rule_line(item));
	json_array_foreach(unconfined, i, item)
		add_text(problems, "the stock %s is loaded and not confined; see events",
			 json_string_value(item));
	for (struct kd_module row = {}; !ask_monitor(KD_GET_MODULE, &row); row.index++)
		if ((row.presence == KD_REWRITTEN || row.presence == KD_ATTACHED) &&
		    has_software_checks(state, &row) && !row.runs_copy)
			add_text(problems,
				 "%s is loaded, and does not run its checked copy; run apply again",
				 FIELD(row.name));
}

/* Ways in which less is in force than was applied. */
json_t *problems_of(const struct kd_status *state, const struct kd_tables *tables,
		    const struct kd_creds *creds)
{
	bool keys = uses_keys(state);
	const struct {
		unsigned long count;
		const char *what;
	} faults[] = {
		{ keys ? state->cpus - state->cpus_with_keys : 0, "CPUs do not enforce the keys" },
		{ state->changed_sites,
		  "of the monitor's patches to the kernel have been overwritten" },
		{ keys ? state->unkeyed_code_pages : 0, "pages of code can be read" },
		{ state->gates_only ? 0 : state->key_failures,
		  "ranges of pages could not be given their key" },
		{ tables->unkeyed, "page tables have no key; run apply again" },
		{ creds->unkeyed, "tasks have credentials with no key; revert, and apply again" },
		{ state->lost_hooks, "hooks on entries or checked functions have been taken out" },
		{ state->unjudged_calls,
		  "calls got past a rule on a function with no ftrace site, while another kprobe's handler was running" },
	};
	json_t *problems = json_array();

	if (state->stepped_down)
		add_text(problems,
			 "memory keys were switched off to let a livepatch load; see events");
	if (state->filter_is_off)
		add_text(
			problems,
			"a revert has switched the software checks off, and then failed; revert again");
	if (state->mode == KD_OFF)
		return problems;
	for (size_t i = 0; i < ARRAY_SIZE(faults); i++)
		if (faults[i].count)
			add_text(problems, "%lu %s", faults[i].count, faults[i].what);
	add_missed(state, problems);
	return problems;
}

static void explain_idle(const struct kd_status *state, json_t *notes)
{
	json_t *rewritten = modules_that_are(KD_REWRITTEN);

	if (state->stuck_hooks)
		add_text(notes, "the idle gatekeeper stays, " STUCK_HOOKS);
	if (state->lingering)
		add_text(
			notes,
			"the idle gatekeeper stays until tasks have returned through its gates (%u, the first %s); run revert again later",
			state->lingering, FIELD(state->lingering_task));
	if (json_array_size(rewritten))
		add_text(notes, "the idle gatekeeper stays while rewritten modules are loaded: %s",
			 joined(rewritten));
	else if (!state->lingering && !state->stuck_hooks)
		add_text(
			notes,
			"the gatekeeper is loaded but idle, and no policy is in force, as an apply or revert has not finished; " FINISH_OR_CLEAR);
}

static void explain_kpatch(const struct kd_status *state, json_t *notes)
{
	const char *way_out =
		state->mode == KD_OFF ? FINISH_OR_CLEAR : "run apply again, or revert";

	if (kpatch_is("transition"))
		add_text(notes, "the runtime kpatch is being switched %s, and waits for %s; %s",
			 kpatch_is("enabled") ? "on" : "off", blocking_task(), way_out);
	else if (is_loaded(KPATCH) && !kpatch_is("enabled"))
		add_text(notes, "the runtime kpatch is loaded but disabled; %s", way_out);
	else if (is_loaded(KPATCH) && !uses_keys(state))
		add_text(
			notes,
			"the runtime kpatch is enabled though memory keys are off, as an apply or revert has not finished; %s",
			way_out);
	else if (!is_loaded(KPATCH) && uses_keys(state))
		add_text(
			notes,
			"without the runtime kpatch, protection is the same, but the kernel patches its code more slowly");
}

json_t *notes_of(const struct kd_status *state)
{
	json_t *notes = json_array(), *trusted = trusted_in_use(), *programs = programs_in_use(),
	       *name;
	const char *key;
	size_t i;

	if (state->mode == KD_OFF && is_loaded(GATEKEEPER))
		explain_idle(state, notes);
	explain_kpatch(state, notes);
	json_object_foreach(programs, key, name)
		if (!json_integer_value(json_object_get(name, "tasks")))
			add_text(notes, "no task belongs to the program %s", key);
	if (uses_keys(state) || uses_software(state))
		add_iommu_note(notes);
	if (state->has_pti)
		add_text(
			notes,
			"page-table isolation is on, so the entry code can be read, and its loads of CR3 have no guard; no CPU with PKS needs pti=on");
	if (state->lacks_vmap_hook)
		add_text(
			notes,
			"in this kernel a mapping by vmap gets a key only for a compartment's own call and heap; other such mappings can bypass the keys");
	if (state->has_kexec_page)
		add_text(
			notes,
			"a kernel is loaded for kexec or kdump, and the page of code that starts it is executable and has no key, and its privileged instructions run unchecked");
	if (state->traced)
		add_text(
			notes,
			"a tracer, a kprobe or a livepatch has been in use, and hijacked code in a strict compartment can pass for one; when they have gone, run apply again");
	if (uses_keys(state))
		json_array_foreach(trusted, i, name)
			add_text(notes, "%s is trusted: it " TRUST_WEAKENS,
				 json_string_value(name));
	return notes;
}
