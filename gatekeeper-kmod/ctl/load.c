// SPDX-License-Identifier: MIT
/* Load a module of the bundle, and what it depends on. */
#include <stdio.h>
#include <string.h>

#include "ctl.h"

#define DEEPEST_DEPENDENCY 32

/* Adds a module to `order` after its dependencies. Skips loaded modules, and verifies each file. */
static enum status plan_load(const struct bundle *bundle, const char *name, json_t *order,
			     int depth)
{
	const json_t *module = bundle_module(bundle, name);
	const char *problem;
	json_t *needed;
	size_t i;

	if (!module || depth > DEEPEST_DEPENDENCY)
		return fail(UNUSABLE,
			    "%s is not in this bundle; see its manifest.json, or use modprobe",
			    name);
	if (is_loaded(name) && is_isolated(bundle, name) && !is_rewritten(name) &&
	    !has_text(modules_that_are(KD_ATTACHED), name))
		return fail(
			FAILED,
			"the stock %s is loaded; attach it with kofferdam-ctl apply, or unload it with rmmod first",
			name);
	if (is_loaded(name) || json_object_get(order, name))
		return FINE;
	json_array_foreach(json_object_get(module, "depends"), i, needed) {
		enum status status =
			plan_load(bundle, json_string_value(needed) ?: "", order, depth + 1);

		if (status)
			return status;
	}
	if ((problem = verify_file(bundle, text("modules/%s.ko", name))))
		return fail(UNUSABLE, "%s", problem);
	json_object_set_new(order, name, json_true());
	return FINE;
}

static char *join_parameters(char **words)
{
	char *line = "";

	for (; *words; words++) {
		char *value = strchr(*words, '=');

		/* The kernel splits at spaces, except between quotes. */
		if (value && strchr(value, ' ') && !strchr(value, '"'))
			line = text("%s%.*s=\"%s\" ", line, (int)(value - *words), *words,
				    value + 1);
		else
			line = text("%s%s ", line, *words);
	}
	return line;
}

static enum status load_in_order(const struct bundle *bundle, json_t *order, void *next,
				 char **words)
{
	const char *name = json_object_iter_key(next);
	enum status status;

	if (!next)
		return FINE;
	status = insert(bundle, "modules", name,
			strcmp(name, words[0]) ? "" : join_parameters(words + 1));
	if (status)
		return status;
	status = load_in_order(bundle, order, json_object_iter_next(order, next), words);
	if (status)
		remove_module(name);
	return status;
}

enum status command_load(const struct options *options)
{
	struct bundle bundle = {};
	const char *problem = open_bundle(&bundle);
	char *name = options->operands[0] = with_underscores(options->operands[0]);
	json_t *order = json_object();
	struct kd_status state = {};
	enum status status;

	if (problem)
		return fail(UNUSABLE, "%s", problem);
	status = plan_load(&bundle, name, order, 0);
	if (status)
		return status;
	if ((problem = foreign_gatekeeper(&bundle)))
		return fail(FAILED, "%s", problem);
	if (ask_monitor(KD_GET_STATUS, &state) || state.mode == KD_OFF)
		return fail(
			FAILED,
			"protection is off, so %s would not be confined; run kofferdam-ctl apply first",
			name);
	if (is_loaded(name) && options->operands[1])
		return fail(
			FAILED,
			"%s is already loaded, so its parameters stay as they are; unload it first",
			name);
	if (has_text(modules_that_are(KD_ATTACHED), name)) {
		printf("The stock %s is loaded and attached already; there is nothing to do.\n",
		       name);
		return FINE;
	}
	hold_signals();
	return load_in_order(&bundle, order, json_object_iter(order), options->operands);
}
