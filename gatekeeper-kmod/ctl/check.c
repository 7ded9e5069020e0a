// SPDX-License-Identifier: MIT
/* Would apply work here? Each check returns what is wrong, or NULL, and changes nothing. */
#include <cpuid.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/utsname.h>

#include "ctl.h"

#define CPUID_PKS (1u << 31)
#define WITHOUT_KEYS "--gates-only gives call rules, checks and blocks without it"

/* Whether the kernel has enabled a CPU feature. CPUID would only say that the CPU has it. */
static bool kernel_uses(const char *flag)
{
	FILE *file = fopen("/proc/cpuinfo", "re");
	char *line = NULL;
	size_t size = 0;
	bool found = false;

	while (file && getline(&line, &size, file) > 0) {
		if (strncmp(line, "flags", 5))
			continue;
		for (char *word = strtok(line, " \t\n"); word; word = strtok(NULL, " \t\n"))
			found |= !strcmp(word, flag);
		break;
	}
	if (file)
		fclose(file);
	return found;
}

const char *other_kernel(const struct bundle *bundle)
{
	const json_t *kernel = json_object_get(bundle->manifest, "kernel");
	const char *running = build_id("/sys/kernel/notes");
	struct utsname system;

	if (!strcmp(running, string_at(kernel, "build_id")))
		return NULL;
	uname(&system);
	return text(
		"the bundle is for %s (build %.12s), but %s (build %.12s) is running; run kofferdam retrofit for this kernel",
		string_at(kernel, "release"), string_at(kernel, "build_id"), system.release,
		running);
}

static const char *check_pks(const struct bundle *bundle)
{
	unsigned int eax, ebx, ecx, edx;

	if (__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && ecx & CPUID_PKS)
		return NULL;
	return text(
		"this CPU has no PKS, or a hypervisor hides it; Intel has it from Alder Lake and Sapphire Rapids on; %s; " WITHOUT_KEYS,
		lacks_copies(bundle) ?: "--software does not need it");
}

static const char *check_fred(const struct bundle *bundle __attribute__((unused)))
{
	return kernel_uses("fred")
		       ? "FRED is in use, which is not supported; boot with fred=off, or use --gates-only"
		       : NULL;
}

static const char *check_pti(const struct bundle *bundle)
{
	const char *name;
	json_t *module;

	json_object_foreach(json_object_get(bundle->manifest, "modules"), name, module)
		if (json_is_true(json_object_get(module, "strict")) && kernel_uses("pti"))
			return text(
				"%s is strict, which does not work with page-table isolation; no CPU with PKS needs that, so boot without pti=on, or use --gates-only",
				name);
	return NULL;
}

static const char *check_stuffing(const struct bundle *bundle)
{
	const json_t *kernel = json_object_get(bundle->manifest, "kernel");

	if (!json_is_true(json_object_get(kernel, "tracing_breaks_stuffing")) ||
	    !strstr(first_line("/sys/devices/system/cpu/vulnerabilities/retbleed"), "Stuffing"))
		return NULL;
	return "this kernel crashes at its first ftrace hook under retbleed=stuff, with or without Kofferdam; boot without that option, or update the kernel";
}

static const char *check_xen(const struct bundle *bundle __attribute__((unused)))
{
	if (strcmp(first_line("/sys/hypervisor/guest_type"), "PV"))
		return NULL;
	return "this is a Xen PV guest, which is not supported; run it as PVH or HVM";
}

const char *untrusted(const struct bundle *bundle)
{
	if (!json_object_get(bundle->manifest, "signature"))
		return "this kernel loads only signed modules, and the bundle is unsigned; run kofferdam sign on it, with a key that is enrolled here (mokutil --import, and one reboot)";
	return text(
		"this kernel does not trust the key that signed the bundle; run mokutil --import %s/" SIGNER
		", reboot, and choose Enroll MOK at the console; or sign it with a key that is enrolled",
		bundle->folder);
}

static const char *check_loading(const struct bundle *bundle)
{
	const char *lockdown = first_line("/sys/kernel/security/lockdown");

	if (!strcmp(first_line("/proc/sys/kernel/modules_disabled"), "1"))
		return "kernel.modules_disabled is set, and stays so until a reboot";
	if (strcmp(first_line("/sys/module/module/parameters/sig_enforce"), "Y") &&
	    (!*lockdown || strstr(lockdown, "[none]")))
		return NULL;
	/* The kernel checks the signature first, so ENOEXEC means that it trusts the key. */
	return insert_module(text("%s/" SIGNED_PROBE, bundle->folder), "") == ENOEXEC
		       ? NULL
		       : untrusted(bundle);
}

static const char *check_livepatches(const struct bundle *bundle)
{
	const char *patch = livepatch_in_transition();

	if (!strcmp(first_line("/proc/sys/kernel/ftrace_enabled"), "0"))
		return "hooks and livepatches need ftrace; set kernel.ftrace_enabled to 1";
	/* Our kpatch is in transition only after a killed apply or revert; apply resumes it. */
	if (bundle->gates_only || bundle->software || !patch || !strcmp(patch, KPATCH))
		return NULL;
	return text("the livepatch %s is in transition, held up by %s; wait for it to finish",
		    patch, blocking_task());
}

static const char *check_lock(const struct bundle *bundle __attribute__((unused)))
{
	struct kd_status state = {};

	return !ask_monitor(KD_GET_STATUS, &state) && state.locked ? LOCKED : NULL;
}

const char *foreign_gatekeeper(const struct bundle *bundle)
{
	const char *loaded = first_line("/sys/module/" GATEKEEPER "/version");
	struct kd_status state = {};

	if (!is_loaded(GATEKEEPER) || !strcmp(loaded, string_at(bundle->manifest, "gatekeeper")))
		return NULL;
	if (!ask_monitor(KD_GET_STATUS, &state) && state.lingering)
		return text(
			"another bundle's gatekeeper stays until %s has returned through a gate; end that task and revert, or put these rules in a policy with that bundle's compartments",
			FIELD(state.lingering_task));
	return "this bundle puts other modules in compartments (or differs in [seal] page_tables, or is from another release) than the one in force; revert first, with its rewritten modules unloaded";
}

/* Skips rewritten modules: the gatekeeper has already compared those with the SGT. */
static const char *other_build(const char *name, const json_t *record)
{
	const char *notes = text("/sys/module/%s/notes/.note.gnu.build-id", name);

	if (!*name || !is_loaded(name) || is_rewritten(name) ||
	    !strcmp(build_id(notes), string_at(record, "build_id")))
		return NULL;
	return text(
		"the loaded %s is not the build that the bundle was made with; unload it, or retrofit again",
		name);
}

static const char *loaded_too_soon(const struct bundle *bundle, const char *name, json_t *record)
{
	struct kd_status state = {};

	if (json_is_false(json_object_get(record, "attachable")) && is_isolated(bundle, name) &&
	    is_loaded(name) && !is_rewritten(name))
		return text(
			"the stock %s is loaded, and is too stripped for ftrace to attach it; unload it, apply, and use kofferdam-ctl load",
			name);
	if (!json_is_true(json_object_get(record, "strict")) || !is_loaded(name))
		return NULL;
	if (is_rewritten(name) &&
	    (bundle->gates_only || (!ask_monitor(KD_GET_STATUS, &state) && uses_keys(&state))))
		return NULL;
	return text(
		"%s is strict, and is loaded already; unload it, apply, and use kofferdam-ctl load",
		name);
}

static const char *check_modules(const struct bundle *bundle)
{
	const char *name, *problem;
	json_t *record;
	size_t i;

	json_object_foreach(json_object_get(bundle->manifest, "modules"), name, record)
		if ((problem = other_build(name, record) ?: loaded_too_soon(bundle, name, record)))
			return problem;
	json_array_foreach(bundle_policy(bundle, "functions"), i, record)
		if ((problem = other_build(string_at(record, "module"), record)))
			return problem;
	return NULL;
}

static const char *check_rules(const struct bundle *bundle)
{
	return bundle->allow_removal ? NULL : forbidden_removals(removals_by_apply(bundle));
}

enum way {
	WITH_KEYS = 1,
	WITH_SOFTWARE = 2,
	GATES_ONLY = 4,
	ALWAYS = WITH_KEYS | WITH_SOFTWARE | GATES_ONLY,
};

static const struct check {
	const char *name;
	const char *(*run)(const struct bundle *bundle);
	enum status status;
	/* The ways of applying that need it. */
	unsigned int when;
} checks[] = {
	{ "bundle", verify_bundle, UNUSABLE, ALWAYS },
	{ "kernel", other_kernel, UNSUPPORTED, ALWAYS },
	{ "pks", check_pks, UNSUPPORTED, WITH_KEYS },
	{ "fred", check_fred, UNSUPPORTED, WITH_KEYS },
	{ "pti", check_pti, UNSUPPORTED, WITH_KEYS },
	{ "software", lacks_copies, UNSUPPORTED, WITH_SOFTWARE },
	{ "stuffing", check_stuffing, UNSUPPORTED, ALWAYS },
	{ "xen", check_xen, UNSUPPORTED, WITH_SOFTWARE | GATES_ONLY },
	{ "loading", check_loading, UNSUPPORTED, ALWAYS },
	{ "lock", check_lock, FAILED, ALWAYS },
	{ "livepatches", check_livepatches, FAILED, ALWAYS },
	{ "gatekeeper", foreign_gatekeeper, FAILED, ALWAYS },
	{ "modules", check_modules, FAILED, ALWAYS },
	{ "rules", check_rules, FAILED, ALWAYS },
};

/* Without an option, use keys if the CPU has them. Software checks that are in force stay. */
static enum way choose_way(struct bundle *bundle)
{
	struct kd_status state = {};
	bool lacks_keys = check_pks(bundle) || check_fred(bundle);

	bundle->gates_only |= !needs_keys(bundle);
	ask_monitor(KD_GET_STATUS, &state);
	if (bundle->gates_only)
		bundle->software = false;
	else if ((lacks_keys || uses_software(&state)) && !lacks_copies(bundle))
		bundle->software = true;
	return bundle->gates_only ? GATES_ONLY : bundle->software ? WITH_SOFTWARE : WITH_KEYS;
}

/* Run every check that can be run. Returns the status of the first that fails. */
static enum status run_checks(struct bundle *bundle, json_t *results, bool for_boot)
{
	const char *unreadable = open_bundle(bundle);
	enum way way = unreadable ? ALWAYS : choose_way(bundle);
	enum status status = FINE;

	for (size_t i = 0; i < (unreadable ? 1 : ARRAY_SIZE(checks)); i++) {
		const char *problem;

		if (!(checks[i].when & way))
			continue;
		/* A reboot clears the temporary obstacles, and may start another kernel. */
		if (for_boot && (checks[i].status == FAILED || checks[i].run == other_kernel))
			continue;
		problem = unreadable ?: checks[i].run(bundle);
		if (problem && !status)
			status = checks[i].status;
		json_array_append_new(
			results,
			json_pack("{s:s,s:b,s:s?}", "name", checks[i].name, "ok", !problem,
				  "problem", problem ? printable(problem, strlen(problem)) : NULL));
	}
	return status;
}

static enum status require(struct bundle *bundle, bool for_boot)
{
	json_t *results = json_array(), *result;
	enum status status = run_checks(bundle, results, for_boot);
	size_t i;

	json_array_foreach(results, i, result)
		if (*string_at(result, "problem"))
			fail(status, "%s", string_at(result, "problem"));
	return status;
}

enum status require_fit(struct bundle *bundle)
{
	return require(bundle, false);
}

enum status require_fit_at_boot(struct bundle *bundle)
{
	return require(bundle, true);
}

static json_t *modules_to_attach(const struct bundle *bundle)
{
	json_t *attached = modules_that_are(KD_ATTACHED), *names = json_array(), *module;
	const char *name;

	json_object_foreach(json_object_get(bundle->manifest, "modules"), name, module)
		if (is_isolated(bundle, name) && is_loaded(name) && !is_rewritten(name) &&
		    !has_text(attached, name) && !other_build(name, module))
			add_text(names, "%s", name);
	return names;
}

static void print_report(const json_t *report)
{
	json_t *item;
	size_t i;

	json_array_foreach(json_object_get(report, "checks"), i, item)
		printf("%-12s %s\n", string_at(item, "name"),
		       *string_at(item, "problem") ? text("FAILED: %s", string_at(item, "problem"))
						   : "ok");
	print_removals("Applying it would take away", json_object_get(report, "removals"));
	print_names("Loaded, and will be attached", json_object_get(report, "attach"));
	print_names("Modules in no compartment, and so not confined",
		    json_object_get(report, "outside_modules"));
	print_names("Livepatches", json_object_get(report, "livepatches"));
	print_neighbours(json_object_get(report, "neighbours"));
	json_array_foreach(json_object_get(report, "notes"), i, item)
		printf("Note: %s\n", json_string_value(item));
}

enum status command_check(const struct options *options)
{
	struct bundle bundle = { .gates_only = options->gates_only,
				 .software = options->software,
				 .allow_removal = options->allow_removal };
	json_t *results = json_array(), *notes = json_array(), *report;
	enum status status = run_checks(&bundle, results, false);

	if (bundle.gates_only && !options->gates_only)
		add_text(
			notes,
			"this bundle isolates no module, so it is applied gates-only, with no memory keys");
	if (bundle.software)
		add_text(notes,
			 "its modules will be confined by software checks, not by memory keys");
	if (!bundle.gates_only)
		add_iommu_note(notes);
	report = json_pack("{s:i,s:b,s:b,s:o,s:o,s:o,s:o,s:o,s:o}", "format", FORMAT, "ok", !status,
			   "gates_only", bundle.gates_only, "checks", results, "attach",
			   modules_to_attach(&bundle), "outside_modules", outside_modules(&bundle),
			   "livepatches", folders_of(LIVEPATCHES "/*/enabled"), "neighbours",
			   neighbours_of(&bundle, notes), "notes", notes);
	json_object_set_new(report, "software", json_boolean(bundle.software));
	json_object_set_new(report, "removals", removals_by_apply(&bundle));
	json_object_set_new(report, "iommu", json_string(iommu_state()));
	if (options->json)
		print_json(report);
	else
		print_report(report);
	return status;
}
