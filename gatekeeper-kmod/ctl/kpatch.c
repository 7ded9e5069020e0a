// SPDX-License-Identifier: MIT
/* The runtime kpatch, and the livepatch transitions that it goes through. */
#include <glob.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>

#include "ctl.h"

static bool livepatch_is(const char *patch, const char *attribute)
{
	return !strcmp(first_line(LIVEPATCHES "/%s/%s", patch, attribute), "1");
}

bool kpatch_is(const char *attribute)
{
	return livepatch_is(KPATCH, attribute);
}

/* The livepatch that is in transition, or NULL. The kernel allows only one at a time. */
const char *livepatch_in_transition(void)
{
	json_t *patches = folders_of(LIVEPATCHES "/*/transition"), *name;
	size_t i;

	json_array_foreach(patches, i, name)
		if (livepatch_is(json_string_value(name), "transition"))
			return json_string_value(name);
	return NULL;
}

/* Names the tasks that block a transition. Idle tasks and other PID namespaces are invisible. */
const char *blocking_task(void)
{
	const char *patch = livepatch_in_transition(), *first = NULL, *behind;
	size_t others = 0;
	glob_t found;

	if (!patch || glob("/proc/[0-9]*/task/*/patch_state", 0, NULL, &found))
		return "a task";
	behind = livepatch_is(patch, "enabled") ? "0" : "1";
	for (size_t i = 0; i < found.gl_pathc; i++) {
		char *task;

		if (strcmp(first_line("%s", found.gl_pathv[i]), behind))
			continue;
		task = dirname(found.gl_pathv[i]);
		if (first)
			others++;
		else
			first = text("%s[%s]", first_line("%s/comm", task), basename(task));
	}
	globfree(&found);
	return others ? text("%s and %zu more", first, others) : first ?: "a task";
}

/* Disabling also reverses a transition that is enabling the patch. */
static bool disable_kpatch(void)
{
	FILE *file = fopen(LIVEPATCHES "/" KPATCH "/enabled", "we");

	if (!file)
		return false;
	fputs("0", file);
	return !fclose(file);
}

/* Retries the unload, since the kernel releases a patch some time after its transition. */
enum status remove_kpatch(unsigned int milliseconds)
{
	unsigned long deadline = deadline_after(milliseconds);

	while (is_loaded(KPATCH)) {
		/* The sysfs write may last the whole transition; do not count that as waiting. */
		if (kpatch_is("enabled") && disable_kpatch())
			deadline = deadline_after(milliseconds);
		if (remove_module(KPATCH) && !pause_before(deadline))
			return fail(FAILED,
				    "%s is keeping " KPATCH " loaded; run the command again later",
				    blocking_task());
	}
	return FINE;
}

/* Loads and enables the kpatch, resuming from whatever state an earlier run left. */
enum status insert_kpatch(const struct bundle *bundle, unsigned int milliseconds)
{
	enum status status = FINE;
	unsigned long deadline;

	if (!kpatch_is("enabled"))
		status = remove_kpatch(milliseconds) ?: insert(bundle, ".", KPATCH, "");
	deadline = deadline_after(milliseconds);
	while (!status && kpatch_is("transition"))
		if (!pause_before(deadline))
			return fail(
				FAILED,
				"%s has held up the runtime kpatch for %g s, so apply is rolled back; try again later, or with a longer --timeout",
				blocking_task(), milliseconds / 1000.0);
	return status;
}
