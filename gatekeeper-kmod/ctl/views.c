// SPDX-License-Identifier: MIT
/* Confined programs: their state, and what an audit has seen of them. */
#include <sys/ioctl.h>

#include "ctl.h"

json_t *programs_in_use(void)
{
	json_t *all = json_object();

	for (struct kd_program_state row = {}; !ask_monitor(KD_GET_PROGRAM, &row); row.index++)
		json_object_set_new(all, FIELD(row.name),
				    json_pack("{s:i,s:s,s:i}", "tasks", row.tasks, "on_violation",
					      response_word(row.response), "profiled_calls",
					      row.system_calls));
	return all;
}

json_t *views_of(const struct kd_status *state)
{
	json_t *programs = programs_in_use();

	if (!json_object_size(programs))
		return json_null();
	return json_pack("{s:o,s:i,s:i,s:i}", "programs", programs, "checked_functions",
			 state->checked_functions, "unchecked_functions",
			 state->unchecked_functions, "checked_returns", state->checked_returns);
}

static json_t *member(json_t *object, const char *key, json_t *(*make)(void))
{
	if (!json_object_get(object, key))
		json_object_set_new(object, key, make());
	return json_object_get(object, key);
}

static void add_record(json_t *line, const struct kd_view_record *record)
{
	json_t *calls = json_object_get(line, "calls"), *program;
	const char *name = FIELD(record->name);

	if (record->kind == KD_VIEW_RECORD_FULL) {
		json_object_set_new(line, "whole", json_false());
		return;
	}
	/* Static functions can share a name. */
	if (record->kind == KD_VIEW_RECORD_CALLS) {
		json_int_t before = json_integer_value(json_object_get(calls, name));

		json_object_set_new(calls, name, json_integer(before + record->count));
		return;
	}
	program = member(json_object_get(line, "programs"), FIELD(record->program), json_object);
	json_array_append_new(record->kind == KD_VIEW_RECORD_MODULE
				      ? member(program, "modules", json_array)
				      : member(member(program, "reached", json_object),
					       FIELD(record->call), json_array),
			      json_string(name));
}

/* Prints the profile as one JSON line, since a partial profile is useless. */
void print_profile(int monitor)
{
	json_t *line = json_pack("{s:i,s:s,s:b,s:{},s:{}}", "format", FORMAT, "kind", "profile",
				 "whole", true, "programs", "calls");

	for (struct kd_view_record record = {}; !ioctl(monitor, KD_GET_VIEW_RECORD, &record);
	     record.index++)
		add_record(line, &record);
	if (json_object_size(json_object_get(line, "calls")))
		print_json(line);
}
