// SPDX-License-Identifier: MIT
/* ioctls to the gatekeeper, and the lists that they return, which are empty if it is not loaded. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "ctl.h"

static const char *const rule_states[] = { "waiting", "in_force", "missed" };

int open_monitor(void)
{
	return open("/proc/" KD_PROC_NAME, O_RDONLY | O_CLOEXEC);
}

/* Returns 0 or an errno value. */
int ask_monitor(unsigned int command, void *data)
{
	int file = open_monitor();
	int error = file < 0 || ioctl(file, command, data) ? errno : 0;

	if (file >= 0)
		close(file);
	return error;
}

enum status no_answer(int error)
{
	if (error == EPERM || error == EACCES)
		return fail(FAILED, "the gatekeeper answers only to root with CAP_SYS_MODULE");
	if (error != ENOTTY)
		return fail(FAILED,
			    "the gatekeeper cannot be asked through /proc/" KD_PROC_NAME ": %s",
			    strerror(error));
	return fail(
		FAILED,
		"the gatekeeper is from another release; revert with the kofferdam-ctl of the bundle that was applied, and make that bundle again");
}

/* If no gatekeeper is loaded, succeeds with a zeroed state, which means "off". */
enum status read_state(struct kd_status *state)
{
	int error;

	*state = (struct kd_status){};
	error = ask_monitor(KD_GET_STATUS, state);
	return error && is_loaded(GATEKEEPER) ? no_answer(error) : FINE;
}

json_t *modules_that_are(enum kd_presence presence)
{
	json_t *names = json_array();

	for (struct kd_module row = {}; !ask_monitor(KD_GET_MODULE, &row); row.index++)
		if (row.presence == presence)
			json_array_append_new(names, JSON_FIELD(row.name));
	return names;
}

/* The summary of the policy in force; the caller frees it. NULL if none, or replaced mid-read. */
json_t *summary_in_use(void)
{
	char first[KD_IDENTITY_SIZE] = "", *bytes = NULL;
	struct kd_summary piece = {};
	size_t size = 0;
	FILE *stream = open_memstream(&bytes, &size);
	json_t *summary;

	if (!stream)
		abort();
	for (; !ask_monitor(KD_GET_SUMMARY, &piece); piece.offset += piece.size) {
		if (!piece.offset)
			memcpy(first, piece.policy, sizeof(first));
		if (memcmp(first, piece.policy, sizeof(first)))
			break;
		fwrite(piece.text, 1, piece.size, stream);
	}
	fclose(stream);
	summary = json_loadb(bytes, size, 0, NULL);
	free(bytes);
	return summary;
}

/* The origin of the rule at `line` on `function`, which may be "NAME [MODULE]"; or NULL. */
json_t *origin_of(const json_t *summary, unsigned int line, const char *function)
{
	json_t *rule;
	size_t i;

	json_array_foreach(json_object_get(summary, "rules"), i, rule) {
		const char *name = string_at(rule, "function"), *origin = string_at(rule, "origin");

		if (*origin && json_integer_value(json_object_get(rule, "line")) == line &&
		    strlen(name) == strcspn(function, " ") &&
		    !strncmp(name, function, strlen(name)))
			return json_printable(origin, strlen(origin));
	}
	return NULL;
}

json_t *rules_in_use(void)
{
	json_t *rules = json_array(), *summary = NULL;

	for (struct kd_rule row = {}; !ask_monitor(KD_GET_RULE, &row); row.index++) {
		summary = summary ?: summary_in_use();
		json_array_append_new(
			rules,
			json_pack("{s:s,s:s?,s:s,s:i,s:o*,s:s,s:s,s:I,s:I}", "kind",
				  row.access == KD_BLOCK ? "block" : "check", "module",
				  *row.module ? FIELD(row.module) : NULL, "function",
				  FIELD(row.function), "line", row.line, "origin",
				  origin_of(summary, row.line, FIELD(row.function)), "subject",
				  FIELD(row.subject), "state", WORD(rule_states, row.state), "hits",
				  row.hits, "evaluations", row.evaluations));
	}
	return rules;
}

static json_t *names_from(unsigned int command)
{
	json_t *names = json_array();

	for (struct kd_name row = {}; !ask_monitor(command, &row); row.index++)
		json_array_append_new(names, JSON_FIELD(row.name));
	return names;
}

json_t *trusted_in_use(void)
{
	return names_from(KD_GET_TRUSTED);
}

json_t *seals_in_use(void)
{
	return names_from(KD_GET_SEAL);
}

const char *response_word(enum kd_response response)
{
	static const char *const words[] = { "log", "kill", "quarantine", "panic" };

	return WORD(words, response);
}
