// SPDX-License-Identifier: MIT
/* Print the gatekeeper's events, one a line. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "ctl.h"

#define FOLLOW_MICROSECONDS 200000
#define NANOSECONDS 1000000000UL

static const char *const accesses[] = { "read", "write", "call", [KD_INSTRUCTION] = "instruction" };
static const char *const actions[] = { "logged", "blocked", "killed" };
static const char *const outcomes[] = { "let through", "blocked", "blocked, task killed" };

static void set_text(json_t *object, const char *key, const char *bytes, size_t size)
{
	char *clean = printable(bytes, size);

	json_object_set_new(object, key, json_string(clean));
	free(clean);
}

static json_t *describe(const struct kd_event *event)
{
	time_t seconds = event->nanoseconds / NANOSECONDS;
	char date[32];
	json_t *line;

	strftime(date, sizeof(date), "%FT%T", gmtime(&seconds));
	line = json_pack("{s:i,s:I,s:o,s:s}", "format", FORMAT, "sequence", event->sequence, "time",
			 json_sprintf("%s.%06luZ", date, event->nanoseconds % NANOSECONDS / 1000),
			 "kind", event->access == KD_NOTICE ? "notice" : "violation");
#define SET_TEXT(key, field) set_text(line, key, event->field, sizeof(event->field))
	if (event->access == KD_NOTICE) {
		SET_TEXT("message", target);
		return line;
	}
	SET_TEXT("compartment", compartment);
	SET_TEXT("source", source);
	SET_TEXT("caller", caller);
	SET_TEXT("target", target);
	SET_TEXT("owner", owner);
	SET_TEXT("task", task);
	json_object_update_new(line, json_pack("{s:i,s:s,s:o,s:s,s:I}", "pid", event->pid, "access",
					       accesses[event->access], "address",
					       json_sprintf("%#lx", event->address), "action",
					       actions[event->action], "count", event->count));
	return line;
}

static void print_line(const struct kd_event *event, const json_t *line)
{
	const char *source = string_at(line, "source"), *caller = string_at(line, "caller");

	printf("%s ", string_at(line, "time"));
	if (event->access == KD_NOTICE) {
		puts(string_at(line, "message"));
		return;
	}
	printf("%s: %s of %s (%s) by %s", string_at(line, "compartment"),
	       event->access == KD_INSTRUCTION ? "privileged use" : accesses[event->access],
	       string_at(line, "target"), string_at(line, "owner"), source);
	if (strcmp(source, caller))
		printf(" from %s", caller);
	printf(" in %s[%d]: %s", string_at(line, "task"), event->pid, outcomes[event->action]);
	printf(event->count > 1 ? ", %lu times\n" : "\n", event->count);
}

enum status command_events(const struct options *options)
{
	unsigned long next = 1;

	setlinebuf(stdout);
	for (;;) {
		struct kd_event event = { .sequence = next };
		int error = ask_monitor(KD_GET_EVENT, &event);
		json_t *line;

		/* There is no further event, or no gatekeeper. */
		if (error == ENOENT) {
			if (!options->follow || access("/proc/" KD_PROC_NAME, F_OK))
				return FINE;
			usleep(FOLLOW_MICROSECONDS);
			continue;
		}
		if (error)
			return fail(FAILED, "the gatekeeper does not answer: %s", strerror(error));
		if (event.sequence != next)
			fprintf(stderr, "kofferdam-ctl: %lu older events were overwritten\n",
				event.sequence - next);
		next = event.sequence + 1;
		line = describe(&event);
		if (options->json)
			print_json(line);
		else
			print_line(&event, line);
		json_decref(line);
	}
}
