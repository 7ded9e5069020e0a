// SPDX-License-Identifier: MIT
/* The commands that change the kernel: apply, load and revert. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "ctl.h"

#define KPATCH_FOLDER LIVEPATCHES "/" KPATCH
#define POLL_MICROSECONDS 20000
#define PATIENCE_SECONDS 120
#define POLLS (PATIENCE_SECONDS * 1000000 / POLL_MICROSECONDS)
#define DEEPEST_DEPENDENCY 32
#define SEE_LOG "; dmesg has the kernel's reason"

static bool kpatch_is(const char *attribute)
{
	return !strcmp(first_line(KPATCH_FOLDER "/%s", attribute), "1");
}

static void disable_kpatch(void)
{
	FILE *file = fopen(KPATCH_FOLDER "/enabled", "we");

	if (file) {
		fputs("0", file);
		fclose(file);
	}
}

/* The kernel lets go of a patch some time after its transition, and takes one change at a time. */
static enum status remove_kpatch(void)
{
	for (int i = 0; i < POLLS && is_loaded(KPATCH); i++) {
		if (kpatch_is("enabled"))
			disable_kpatch();
		if (remove_module(KPATCH))
			usleep(POLL_MICROSECONDS);
	}
	if (is_loaded(KPATCH))
		return fail(FAILED, "a task is keeping " KPATCH " loaded; run revert again later");
	return FINE;
}

static enum status insert(const struct bundle *bundle, const char *folder, const char *name,
			  const char *parameters)
{
	int error = insert_module(text("%s/%s/%s.ko", bundle->folder, folder, name), parameters);

	/* Something else may have loaded a dependency meanwhile; but init can say EEXIST too. */
	if (error && !(error == EEXIST && is_loaded(name)))
		return fail(FAILED, "%s did not load: %s" SEE_LOG, name, strerror(error));
	return FINE;
}

static enum status insert_kpatch(const struct bundle *bundle)
{
	enum status status = remove_kpatch() ?: insert(bundle, ".", KPATCH, "");

	for (int i = 0; !status && kpatch_is("transition"); i++) {
		if (i == POLLS)
			return fail(FAILED,
				    "a task is holding up the runtime kpatch; try again later");
		usleep(POLL_MICROSECONDS);
	}
	return status;
}

static enum status set_mode(enum kd_mode mode)
{
	struct kd_request request = { .mode = mode };
	int error = ask_monitor(KD_SET_MODE, &request);

	if (!error)
		return FINE;
	return fail(error == ENODEV ? UNSUPPORTED : FAILED, "%s",
		    *request.refusal ? request.refusal : strerror(error));
}

/* A change that has begun is finished or undone. */
static void hold_signals(void)
{
	sigset_t all;

	sigfillset(&all);
	sigprocmask(SIG_BLOCK, &all, NULL);
}

enum status command_apply(const struct options *options)
{
	bool had_gatekeeper = is_loaded(GATEKEEPER), had_kpatch = kpatch_is("enabled");
	struct bundle bundle = {};
	enum status status = require_fit(&bundle);

	if (status)
		return status;
	hold_signals();
	if (!had_gatekeeper)
		status = insert(&bundle, ".", GATEKEEPER, "");
	if (!status && !had_kpatch)
		status = insert_kpatch(&bundle);
	status = status ?: set_mode(options->audit ? KD_AUDIT : KD_ENFORCE);
	if (!status) {
		puts(options->audit ? "Auditing: violations are logged and let through."
				    : "Protection is on.");
		return FINE;
	}
	if (!had_kpatch)
		remove_kpatch();
	if (!had_gatekeeper)
		remove_module(GATEKEEPER);
	return status;
}

enum status command_revert(const struct options *options __attribute__((unused)))
{
	enum status status;

	if (!is_loaded(GATEKEEPER)) {
		puts("Protection was not on.");
		return FINE;
	}
	hold_signals();
	status = set_mode(KD_OFF) ?: remove_kpatch();
	if (status)
		return status;
	if (remove_module(GATEKEEPER))
		puts("Protection is off. The gatekeeper stays, idle, while rewritten modules are loaded.");
	else
		puts("Protection is off.");
	return FINE;
}

/* List a module after those that it needs, leaving out what is loaded, and check each file. */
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
	if (is_loaded(name) && json_is_true(json_object_get(module, "isolated")) &&
	    !is_rewritten(name))
		return fail(FAILED, "the stock %s is loaded; unload it with rmmod first", name);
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
	char *joined = "";

	for (; *words; words++) {
		char *value = strchr(*words, '=');

		/* The kernel splits at spaces, except between quotes. */
		if (value && strchr(value, ' ') && !strchr(value, '"'))
			joined = text("%s%.*s=\"%s\" ", joined, (int)(value - *words), *words,
				      value + 1);
		else
			joined = text("%s%s ", joined, *words);
	}
	return joined;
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
	char *name = options->operands[0];
	json_t *order = json_object();
	struct kd_status state = {};
	enum status status;

	if (problem)
		return fail(UNUSABLE, "%s", problem);
	for (char *dash = name; (dash = strchr(dash, '-'));)
		*dash = '_';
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
	hold_signals();
	return load_in_order(&bundle, order, json_object_iter(order), options->operands);
}
