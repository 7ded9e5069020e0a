// SPDX-License-Identifier: MIT
/* Print events and audit records. --follow can run for ever, so this file must not leak memory. */
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>

#include "ctl.h"

static const char *const accesses[] = {
	[KD_READ] = "read",
	[KD_WRITE] = "write",
	[KD_CALL] = "call",
	[KD_INSTRUCTION] = "instruction",
	[KD_ARGUMENT] = "argument",
	[KD_RETURN] = "return",
	[KD_BLOCK] = "block",
	[KD_UNREADABLE] = "unreadable",
	[KD_ENTRY] = "entry",
	[KD_POINTER] = "pointer",
	[KD_UNREACHABLE] = "unreachable",
	[KD_STRAY_CALL] = "stray_call",
	[KD_STRAY_RETURN] = "stray_return",
};
static const char *const actions[] = { "logged",      "blocked",  "killed",
				       "quarantined", "panicked", "allowed" };
static const char *const outcomes[] = { "let through",
					"blocked",
					"blocked, task killed",
					"blocked, compartment quarantined",
					"blocked, kernel panicked",
					"doubtful, allowed" };
static const char *const observation_kinds[] = { "call",  "pointer_call", "entry",
						 "write", "shared",	  "pointer",
						 "store", "shared_with",  "crossing" };
static const char *const memories[] = { "object", "variable",	"per-cpu-variable",
					"stack",  "page-cache", "per-cpu",
					"pages",  "vmalloc",	"modules",
					"packet" };

static bool is_from_rule(const struct kd_event *event)
{
	return event->access == KD_ARGUMENT || event->access == KD_RETURN ||
	       event->access == KD_BLOCK || event->access == KD_UNREADABLE;
}

static bool is_from_view(const struct kd_event *event)
{
	return event->access >= KD_UNREACHABLE && event->access <= KD_STRAY_RETURN;
}

static json_t *time_of(const struct kd_event *event)
{
	time_t seconds = event->nanoseconds / NANOSECONDS;
	char date[32];

	strftime(date, sizeof(date), "%FT%T", gmtime(&seconds));
	return json_sprintf("%s.%06luZ", date, event->nanoseconds % NANOSECONDS / 1000);
}

static json_t *stack_of(const struct kd_event *event)
{
	const char *frame = event->stack, *end = frame + strnlen(frame, sizeof(event->stack));
	json_t *frames = json_array();

	/* A frame with no newline has been cut short. */
	for (const char *next; (next = memchr(frame, '\n', end - frame)); frame = next + 1)
		json_array_append_new(frames, json_printable(frame, next - frame));
	return frames;
}

/* Adds the origin of the event's rule, if the policy in force still has the rule at that line. */
static void add_origin(json_t *line, const struct kd_event *event)
{
	static char identity[KD_IDENTITY_SIZE];
	static json_t *summary;
	struct kd_summary piece = {};

	if (ask_monitor(KD_GET_SUMMARY, &piece))
		return;
	if (!summary || memcmp(identity, piece.policy, sizeof(identity))) {
		memcpy(identity, piece.policy, sizeof(identity));
		json_decref(summary);
		summary = summary_in_use();
	}
	json_object_update_new(
		line, json_pack("{s:o*}", "origin",
				origin_of(summary, event->line, string_at(line, "target"))));
}

static const char *kind_of(const struct kd_event *event)
{
	if (event->access == KD_NOTICE)
		return "notice";
	return event->action == KD_ALLOWED ? "doubtful" : "violation";
}

static json_t *describe(const struct kd_event *event)
{
	json_t *line = json_pack("{s:i,s:I,s:o,s:s}", "format", FORMAT, "sequence", event->sequence,
				 "time", time_of(event), "kind", kind_of(event));

#define SET_TEXT(key, field) json_object_set_new(line, key, JSON_FIELD(event->field))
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
	json_object_update_new(line,
			       json_pack("{s:i,s:s,s:o,s:s,s:I}", "pid", event->pid, "access",
					 WORD(accesses, event->access), "address",
					 json_sprintf("%#lx", event->address), "action",
					 WORD(actions, event->action), "count", event->count));
	if (is_from_rule(event))
		json_object_update_new(line,
				       json_pack("{s:i,s:o,s:o}", "line", event->line, "subject",
						 JSON_FIELD(event->subject), "value",
						 json_sprintf("%ld", (long)event->address)));
	if (is_from_rule(event))
		add_origin(line, event);
	if (event->access == KD_POINTER)
		SET_TEXT("subject", subject);
	if (is_from_view(event)) {
		SET_TEXT("program", owner);
		SET_TEXT("system_call", subject);
		json_object_set_new(line, "owner", json_string("code"));
	}
	json_object_set_new(line, "stack", stack_of(event));
	return line;
}

static void print_access(const struct kd_event *event, const json_t *line)
{
	const char *target = string_at(line, "target"), *subject = string_at(line, "subject");

	if (event->access == KD_BLOCK)
		printf("call of %s", target);
	else if (event->access == KD_UNREADABLE)
		printf("unreadable %s at %s in a call of %s", subject, string_at(line, "address"),
		       target);
	else if (event->access == KD_POINTER)
		printf("call of %s with a pointer to %s", subject, target);
	else if (is_from_view(event))
		printf("%s %s",
		       event->access == KD_UNREACHABLE	? "call of the unreachable"
		       : event->access == KD_STRAY_CALL ? "stray call of"
							: "stray return to",
		       target);
	else if (is_from_rule(event))
		printf("%s = %s in a call of %s", subject, string_at(line, "value"), target);
	else
		printf("%s of %s",
		       event->access == KD_INSTRUCTION ? "privileged use"
						       : string_at(line, "access"),
		       target);
	if (is_from_rule(event))
		printf(" (policy line %u%s%s)", event->line,
		       *string_at(line, "origin") ? ", from " : "", string_at(line, "origin"));
	else if (is_from_view(event))
		printf(" (program %s, in %s)", string_at(line, "program"),
		       string_at(line, "system_call"));
	else if (*event->owner)
		printf(" (%s)", string_at(line, "owner"));
}

static void print_line(const struct kd_event *event, const json_t *line)
{
	const char *source = string_at(line, "source"), *caller = string_at(line, "caller");

	printf("%s ", string_at(line, "time"));
	if (event->access == KD_NOTICE) {
		puts(string_at(line, "message"));
		return;
	}
	printf("%s: ", string_at(line, "compartment"));
	print_access(event, line);
	printf(" by %s", source);
	if (*caller && strcmp(source, caller))
		printf(" from %s", caller);
	printf(" in %s[%d]: %s", string_at(line, "task"), event->pid,
	       WORD(outcomes, event->action));
	printf(event->count > 1 ? ", %lu times\n" : "\n", event->count);
}

void print_event(const struct kd_event *event, bool json)
{
	json_t *line = describe(event);

	if (json)
		print_json(line);
	else
		print_line(event, line);
	json_decref(line);
}

/* The line gets the time of the event after the gap, so that the output stays in order. */
void print_dropped(unsigned long count, const struct kd_event *next, bool json)
{
	json_t *line = json_pack("{s:i,s:s,s:o,s:I}", "format", FORMAT, "kind", "dropped", "time",
				 time_of(next), "count", count);

	if (json)
		print_json(line);
	else
		printf("%s dropped: %lu older events were overwritten\n", string_at(line, "time"),
		       count);
	json_decref(line);
}

static json_t *describe_observation(const struct kd_observation *seen)
{
	const char *subject = seen->kind == KD_SEEN_POINTER_CALL ? "into"
			      : seen->kind == KD_SEEN_CROSSING	 ? "from"
								 : "function";
	json_t *line =
		json_pack("{s:i,s:s,s:s,s:o,s:o,s:o,s:I}", "format", FORMAT, "kind", "observation",
			  "seen", WORD(observation_kinds, seen->kind), "compartment",
			  JSON_FIELD(seen->compartment), "module", JSON_FIELD(seen->module),
			  subject, JSON_FIELD(seen->name), "count", seen->count);
	json_t *arguments;

	if (seen->kind == KD_SEEN_WRITE)
		json_object_update_new(line, json_pack("{s:s,s:o,s:I,s:I,s:I}", "memory",
						       WORD(memories, seen->memory), "cache",
						       JSON_FIELD(seen->cache), "offset",
						       (json_int_t)seen->offset, "size",
						       (json_int_t)seen->size, "object_size",
						       (json_int_t)seen->object_size));
	if (seen->kind == KD_SEEN_SHARER)
		json_object_set_new(line, "sharer", JSON_FIELD(seen->cache));
	if (seen->kind == KD_SEEN_CALL)
		json_object_set_new(line, "raises", json_integer(seen->part));
	if (seen->kind != KD_SEEN_ENTRY)
		return line;
	json_object_set_new(line, "gated", json_integer(seen->part));
	arguments = json_array();
	for (int i = 0; i < KD_REGISTER_ARGUMENTS; i++)
		json_array_append_new(arguments,
				      json_pack("{s:[I,I],s:[I,I]}", "narrow", seen->narrow[i][0],
						seen->narrow[i][1], "wide", seen->wide[i][0],
						seen->wide[i][1]));
	json_object_set_new(line, "arguments", arguments);
	return line;
}

/* True for a new record, a wider argument range, or a count that doubled (if `last`, changed). */
static bool is_worth_printing(const json_t *line, const json_t *earlier, bool last)
{
	json_int_t count = json_integer_value(json_object_get(line, "count"));
	json_int_t before = json_integer_value(json_object_get(earlier, "count"));
	const json_t *arguments = json_object_get(line, "arguments");

	return !earlier || (last ? count != before : count / 2 >= before) ||
	       (arguments && !json_equal(arguments, json_object_get(earlier, "arguments")));
}

/* `printed` holds each record's latest line. With `last`, every changed count is printed. */
void print_observations(int monitor, json_t *printed, bool last)
{
	for (struct kd_observation seen = {}; !ioctl(monitor, KD_GET_OBSERVATION, &seen);
	     seen.index++) {
		json_t *line = seen.kind == KD_SEEN_LOST
				       ? json_pack("{s:i,s:s,s:I}", "format", FORMAT, "kind",
						   "unobserved", "count", seen.count)
				       : describe_observation(&seen);
		char key[sizeof("4294967295")];

		snprintf(key, sizeof(key), "%u", seen.index);
		if (is_worth_printing(line, json_object_get(printed, key), last)) {
			print_json(line);
			json_object_set(printed, key, line);
		}
		json_decref(line);
	}
}

unsigned long count_observations(int monitor)
{
	unsigned long count = 0;

	for (struct kd_observation seen = {}; !ioctl(monitor, KD_GET_OBSERVATION, &seen);
	     seen.index++)
		count += seen.kind != KD_SEEN_LOST;
	return count;
}
