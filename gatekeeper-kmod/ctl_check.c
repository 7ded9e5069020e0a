// SPDX-License-Identifier: MIT
/* Would apply work here? Each check returns what is wrong, or NULL, and changes nothing. */
#include <cpuid.h>
#include <glob.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/utsname.h>

#include "ctl.h"

#define CPUID_PKS (1u << 31)

/* Whether the kernel uses a CPU feature, which is not the same as the CPU's having it. */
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

/* The names of the folders that hold the files that match a pattern. */
static json_t *folders_of(const char *pattern)
{
	json_t *names = json_array();
	glob_t found;

	if (!glob(pattern, 0, NULL, &found))
		for (size_t i = 0; i < found.gl_pathc; i++) {
			const char *name = basename(dirname(found.gl_pathv[i]));

			json_array_append_new(names, json_string(printable(name, strlen(name))));
		}
	return names;
}

static const char *check_kernel(const struct bundle *bundle)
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

static const char *check_pks(const struct bundle *bundle __attribute__((unused)))
{
	unsigned int eax, ebx, ecx, edx;

	if (__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && ecx & CPUID_PKS)
		return NULL;
	return "this CPU has no PKS, or a hypervisor hides it; Intel has it from Alder Lake and Sapphire Rapids on";
}

static const char *check_fred(const struct bundle *bundle __attribute__((unused)))
{
	return kernel_uses("fred") ? "FRED is in use, which is not supported; boot with fred=off"
				   : NULL;
}

static const char *check_pti(const struct bundle *bundle __attribute__((unused)))
{
	if (!kernel_uses("pti"))
		return NULL;
	return "page-table isolation is in use, which is not supported; no CPU with PKS needs it, so boot without pti=on";
}

static const char *check_loading(const struct bundle *bundle __attribute__((unused)))
{
	const char *lockdown = first_line("/sys/kernel/security/lockdown");

	if (!strcmp(first_line("/proc/sys/kernel/modules_disabled"), "1"))
		return "kernel.modules_disabled is set, and stays so until a reboot";
	if (!strcmp(first_line("/sys/module/module/parameters/sig_enforce"), "Y") ||
	    (*lockdown && !strstr(lockdown, "[none]")))
		return "this kernel loads only signed modules, and a bundle's are unsigned; boot without module.sig_enforce and lockdown";
	return NULL;
}

static const char *check_livepatches(const struct bundle *bundle __attribute__((unused)))
{
	json_t *name;
	size_t i;

	if (!strcmp(first_line("/proc/sys/kernel/ftrace_enabled"), "0"))
		return "livepatches need ftrace; set kernel.ftrace_enabled to 1";
	json_t *patches = folders_of(LIVEPATCHES "/*/transition");
	json_array_foreach(patches, i, name)
		if (!strcmp(first_line(LIVEPATCHES "/%s/transition", json_string_value(name)), "1"))
			return text("the livepatch %s is in transition; wait for it to finish",
				    json_string_value(name));
	return NULL;
}

const char *foreign_gatekeeper(const struct bundle *bundle)
{
	const char *loaded = first_line("/sys/module/" GATEKEEPER "/version");

	if (!is_loaded(GATEKEEPER) || !strcmp(loaded, string_at(bundle->manifest, "gatekeeper")))
		return NULL;
	return "another bundle is in use; unload its modules and run kofferdam-ctl revert";
}

static const char *check_modules(const struct bundle *bundle)
{
	const char *name, *stock = NULL;
	json_t *module;

	json_object_foreach(json_object_get(bundle->manifest, "modules"), name, module) {
		const char *notes = text("/sys/module/%s/notes/.note.gnu.build-id", name);

		if (!is_loaded(name) || is_rewritten(name))
			continue;
		if (json_is_true(json_object_get(module, "isolated")))
			stock = stock ? text("%s, %s", stock, name) : name;
		else if (strcmp(build_id(notes), string_at(module, "build_id")))
			return text(
				"the loaded %s is not the build that the bundle was made with; unload it, or retrofit again",
				name);
	}
	return stock ? text("already loaded, and so not isolated: %s; unload with rmmod first",
			    stock)
		     : NULL;
}

static const struct check {
	const char *name;
	const char *(*run)(const struct bundle *bundle);
	enum status status;
} checks[] = {
	{ "bundle", verify_bundle, UNUSABLE },
	{ "kernel", check_kernel, UNSUPPORTED },
	{ "pks", check_pks, UNSUPPORTED },
	{ "fred", check_fred, UNSUPPORTED },
	{ "pti", check_pti, UNSUPPORTED },
	{ "loading", check_loading, UNSUPPORTED },
	{ "livepatches", check_livepatches, FAILED },
	{ "gatekeeper", foreign_gatekeeper, FAILED },
	{ "modules", check_modules, FAILED },
};

/* Run every check that can be run. Returns the status of the first that fails. */
static enum status run_checks(struct bundle *bundle, json_t *results)
{
	const char *unreadable = open_bundle(bundle);
	enum status status = FINE;

	for (size_t i = 0; i < (unreadable ? 1 : ARRAY_SIZE(checks)); i++) {
		const char *problem = unreadable ?: checks[i].run(bundle);

		if (problem && !status)
			status = checks[i].status;
		json_array_append_new(
			results,
			json_pack("{s:s,s:b,s:s?}", "name", checks[i].name, "ok", !problem,
				  "problem", problem ? printable(problem, strlen(problem)) : NULL));
	}
	return status;
}

enum status require_fit(struct bundle *bundle)
{
	json_t *results = json_array(), *result;
	enum status status = run_checks(bundle, results);
	size_t i;

	json_array_foreach(results, i, result)
		if (*string_at(result, "problem"))
			fail(status, "%s", string_at(result, "problem"));
	return status;
}

/* These run with the core's rights. */
static json_t *outside_modules(const struct bundle *bundle)
{
	json_t *loaded = folders_of("/sys/module/*/initstate"), *outside = json_array(), *item;
	size_t i;

	json_array_foreach(loaded, i, item) {
		const char *name = json_string_value(item);

		if (strcmp(name, GATEKEEPER) && !is_rewritten(name) &&
		    !json_is_true(json_object_get(bundle_module(bundle, name), "isolated")))
			json_array_append(outside, item);
	}
	return outside;
}

static void print_names(const char *title, const json_t *names)
{
	json_t *name;
	size_t i;

	json_array_foreach(names, i, name)
		printf("%s%s%s", i ? ", " : title, json_string_value(name),
		       i + 1 == json_array_size(names) ? "\n" : "");
}

enum status command_check(const struct options *options)
{
	json_t *results = json_array(), *patches = folders_of(LIVEPATCHES "/*/enabled"), *result;
	struct bundle bundle = {};
	enum status status = run_checks(&bundle, results);
	size_t i;

	if (options->json) {
		print_json(json_pack("{s:i,s:b,s:o,s:o,s:o}", "format", FORMAT, "ok", !status,
				     "checks", results, "outside_modules", outside_modules(&bundle),
				     "livepatches", patches));
		return status;
	}
	json_array_foreach(results, i, result)
		printf("%-12s %s\n", string_at(result, "name"),
		       *string_at(result, "problem")
			       ? text("FAILED: %s", string_at(result, "problem"))
			       : "ok");
	print_names("Modules that keep the core's rights: ", outside_modules(&bundle));
	print_names("Livepatches: ", patches);
	return status;
}
