// SPDX-License-Identifier: MIT
/* Find neighbours: other software that patches, hooks or reads protected code. None is fatal. */
#include <glob.h>
#include <mntent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ctl.h"

#define VMLINUX "vmlinux"
/* As wide as the kernel's own names, KSYM_NAME_LEN and MODULE_NAME_LEN. */
#define SYMBOL_SIZE 512
#define SYMBOL_WIDTH "511"
#define MODULE_WIDTH "55"
#define ENDBR_SIZE 4

struct survey {
	const struct bundle *bundle;
	json_t *neighbours;
	/* Functions that livepatches replace, and those with rules, by qualified_name(). */
	json_t *replaced, *ruled;
	bool protection_on;
};

/* `module` is empty for vmlinux. */
static const char *qualified_name(const char *module, const char *function)
{
	return *module ? text("%s [%s]", function, module) : text("%s", function);
}

/* The kernel's lists do not say which of two duplicates they mean, so name#2 is just name. */
static const char *symbol_of(const json_t *rule)
{
	const char *function = string_at(rule, "function");

	return text("%.*s", (int)strcspn(function, "#"), function);
}

static bool is_checked(const struct bundle *bundle, const char *module, const char *function)
{
	size_t i, size = strlen(function);
	json_t *item;

	json_array_foreach(bundle_policy(bundle, "functions"), i, item)
		if (!strcmp(string_at(item, "module"), module) &&
		    !strncmp(string_at(item, "function"), function, size) &&
		    !strcmp(symbol_of(item), function))
			return true;
	return false;
}

static bool is_watched(const struct bundle *bundle, const char *module, const char *function)
{
	return is_isolated(bundle, module) || is_checked(bundle, module, function);
}

static void add(struct survey *survey, const char *kind, const char *name, const char *function,
		const char *note)
{
	json_array_append_new(
		survey->neighbours,
		json_pack("{s:s,s:o,s:o*,s:s}", "kind", kind, "name",
			  json_printable(name, strlen(name)), "function",
			  function ? json_printable(function, strlen(function)) : NULL, "note",
			  note));
}

static const char *livepatch_note(bool checked, bool isolated)
{
	const char *rules =
		"checks and blocks run before the replacement, but a replaced caller may hold an inlined copy, which they do not cover";
	const char *gates =
		"the replacement makes its calls with no gate, and so under no call rule";

	return checked && isolated ? text("%s; %s", rules, gates) : checked ? rules : gates;
}

static void find_livepatches(struct survey *survey)
{
	glob_t found;

	if (glob(LIVEPATCHES "/*/*/*,*", 0, NULL, &found))
		return;
	for (size_t i = 0; i < found.gl_pathc; i++) {
		char *patch = strtok(found.gl_pathv[i] + sizeof(LIVEPATCHES), "/");
		const char *object = strtok(NULL, "/"), *function = strtok(NULL, ",");
		const char *module = strcmp(object, VMLINUX) ? object : "";

		if (!function || !is_watched(survey->bundle, module, function))
			continue;
		add_text(survey->replaced, "%s", qualified_name(module, function));
		if (strcmp(patch, KPATCH))
			add(survey, "livepatch", patch, qualified_name(module, function),
			    livepatch_note(is_checked(survey->bundle, module, function),
					   is_isolated(survey->bundle, module)));
	}
	globfree(&found);
}

/* The module of a hook's callback, or else its name. ftrace names no hook at a shared site. */
static const char *hook_owner(const char *details)
{
	const char *module = strchr(details, '['), *callback = strstr(details, "->");

	if (module)
		return text("%.*s", (int)strcspn(module + 1, " ]"), module + 1);
	if (!callback || strstr(callback, "ops_list_func"))
		return "unknown";
	return text("%.*s", (int)strcspn(callback + 2, "+ \t\n"), callback + 2);
}

/* FUNCTION [MODULE] (HOOKS) FLAGS tramp: ADDRESS (CALLBACK) ->CALLBACK */
static void read_ftrace_line(struct survey *survey, const char *line)
{
	char function[SYMBOL_SIZE], module[KD_NAME_SIZE] = "";
	const char *details = strchr(line, '('), *owner;
	int hooks;

	if (!details || sscanf(details, "(%d)", &hooks) != 1 ||
	    sscanf(line, "%" SYMBOL_WIDTH "s [%" MODULE_WIDTH "[^] ]", function, module) < 1 ||
	    !is_watched(survey->bundle, module, function))
		return;
	owner = hook_owner(details);
	/* Discount the gatekeeper's hook, and that of livepatches, which are already listed. */
	if (!strcmp(owner, GATEKEEPER) || (hooks > 1 && survey->protection_on))
		hooks--;
	if (hooks > has_text(survey->replaced, qualified_name(module, function)))
		add(survey, "ftrace", owner, qualified_name(module, function),
		    "it shares the ftrace site with any hook of the gatekeeper's, and goes on working");
}

/* The gatekeeper has one kprobe at the start of each checked function that has no ftrace site. */
static bool take_own_probe(struct survey *survey, const char *function)
{
	json_t *item;
	size_t i;

	json_array_foreach(survey->ruled, i, item)
		if (!strcmp(json_string_value(item), function))
			return !json_array_remove(survey->ruled, i);
	return false;
}

/* ADDRESS TYPE FUNCTION+OFFSET MODULE [FLAG]... */
static void read_kprobe_line(struct survey *survey, const char *line)
{
	char type, function[SYMBOL_SIZE], module[KD_NAME_SIZE] = "";
	bool at_ftrace_site = strstr(line, "[FTRACE]");
	const char *note = "it goes on working";
	unsigned int offset;

	if (sscanf(line, "%*s %c %" SYMBOL_WIDTH "[^+]+%x %" MODULE_WIDTH "[^[ \n]", &type,
		   function, &offset, module) < 3 ||
	    strstr(line, "[GONE]") || !is_watched(survey->bundle, module, function))
		return;
	if (!at_ftrace_site && offset <= ENDBR_SIZE &&
	    take_own_probe(survey, qualified_name(module, function)))
		return;
	if (!at_ftrace_site && is_isolated(survey->bundle, module) && !is_rewritten(module))
		note = "if it is on a call that attaching the module must patch, apply refuses until it is removed";
	add(survey, "kprobe",
	    text("%s at %s+%#x", type == 'r' ? "kretprobe" : "kprobe", function, offset),
	    qualified_name(module, function), note);
}

/* Opens a file in tracefs or debugfs only if that is mounted, since check changes nothing. */
static FILE *open_in(const char *file_system, const char *path)
{
	FILE *mounts = setmntent("/proc/self/mounts", "re"), *file = NULL;
	const struct mntent *mount;

	while (mounts && !file && (mount = getmntent(mounts)))
		if (!strcmp(mount->mnt_type, file_system))
			file = fopen(text("%s/%s", mount->mnt_dir, path), "re");
	if (mounts)
		endmntent(mounts);
	return file;
}

static bool read_lines(struct survey *survey, FILE *file,
		       void (*read_line)(struct survey *survey, const char *line))
{
	char *line = NULL;
	size_t size = 0;

	if (!file)
		return false;
	while (getline(&line, &size, file) > 0)
		read_line(survey, line);
	free(line);
	fclose(file);
	return true;
}

/* The loaded modules that are in no compartment, and so run with the core's rights. */
json_t *outside_modules(const struct bundle *bundle)
{
	json_t *loaded = folders_of("/sys/module/*/initstate"), *outside = json_array(), *item;
	size_t i;

	json_array_foreach(loaded, i, item) {
		const char *name = json_string_value(item);

		if (strcmp(name, GATEKEEPER) && !is_rewritten(name) && !is_isolated(bundle, name))
			json_array_append(outside, item);
	}
	return outside;
}

static void find_modules(struct survey *survey)
{
	json_t *outside = outside_modules(survey->bundle), *item;
	size_t i;

	json_array_foreach(outside, i, item) {
		const char *name = json_string_value(item);
		const char *taint = first_line("/sys/module/%s/taint", name);

		if (has_text(bundle_policy(survey->bundle, "trusted"), name))
			add(survey, "trusted", name, NULL, "with keys it " TRUST_WEAKENS);
		else if (strpbrk(taint, "OP"))
			add(survey, "module", name, NULL,
			    text("it is %s; with keys it may not read or patch code, unless it is listed under [outside] trusted",
				 strchr(taint, 'P') ? "proprietary" : "out-of-tree"));
	}
}

json_t *neighbours_of(const struct bundle *bundle, json_t *notes)
{
	struct survey survey = { bundle, json_array(), json_array(), json_array(), false };
	json_t *rules = rules_in_use(), *rule;
	struct kd_status state = {};
	size_t i;

	survey.protection_on = !ask_monitor(KD_GET_STATUS, &state) && state.mode != KD_OFF;
	json_array_foreach(rules, i, rule) {
		const char *function = qualified_name(string_at(rule, "module"), symbol_of(rule));

		if (survey.protection_on && !strcmp(string_at(rule, "state"), "in_force") &&
		    !has_text(survey.ruled, function))
			add_text(survey.ruled, "%s", function);
	}
	find_livepatches(&survey);
	if (!read_lines(&survey, open_in("tracefs", "enabled_functions"), read_ftrace_line))
		add_text(notes,
			 "ftrace hooks were not looked for; mount tracefs to have them named");
	if (!read_lines(&survey, open_in("debugfs", "kprobes/list"), read_kprobe_line))
		add_text(notes, "kprobes were not looked for; mount debugfs to have them named");
	find_modules(&survey);
	return survey.neighbours;
}

/* A tracer may hook every function of a module, so those with the same note share a line. */
void print_neighbours(const json_t *neighbours)
{
	json_t *groups = json_object(), *item;
	const char *heading;
	size_t i;

	json_array_foreach(neighbours, i, item) {
		heading = text("%-9s %s: %s", string_at(item, "kind"), string_at(item, "name"),
			       string_at(item, "note"));
		if (!json_object_get(groups, heading))
			json_object_set_new(groups, heading, json_array());
		json_array_append(json_object_get(groups, heading),
				  json_object_get(item, "function"));
	}
	if (json_object_size(groups))
		puts("Neighbours:");
	json_object_foreach(groups, heading, item) {
		printf("  %s\n", heading);
		print_names("            on", item);
	}
}
