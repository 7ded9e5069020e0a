// SPDX-License-Identifier: MIT
/* The summary of what is in force, for apply and status, and the test for status --require. */
#include <string.h>

#include "ctl.h"

#define NO_RULE "there are no memory keys, and the policy has no check, block, call rule or program"

static void add_count(json_t *list, size_t count, const char *format)
{
	if (count)
		add_text(list, format, count, count == 1 ? "" : "s");
}

/* What the applied policy enforces, or in audit mode would. */
static json_t *protections_of(const struct kd_status *state)
{
	json_t *list = json_array(), *all = json_object(), *ruled = json_object();
	json_t *rules = rules_in_use(), *rule;
	size_t checked = json_array_size(checked_compartments(state)), checks = 0, blocks = 0, i;

	for (struct kd_module row = {}; !ask_monitor(KD_GET_MODULE, &row); row.index++) {
		json_object_set_new(all, FIELD(row.compartment), json_true());
		if (row.restricted || row.denied_calls)
			json_object_set_new(ruled, FIELD(row.compartment), json_true());
	}
	json_array_foreach(rules, i, rule)
		if (strcmp(string_at(rule, "state"), "missed"))
			++*(strcmp(string_at(rule, "kind"), "block") ? &checks : &blocks);
	if (uses_keys(state)) {
		add_count(list, json_object_size(all) - checked,
			  "memory keys for %zu compartment%s");
		add_text(list, "keys on code and page tables");
		add_count(list, json_array_size(seals_in_use()), "%zu sealed variable%s");
	}
	add_count(list, checked, "software checks for %zu compartment%s");
	add_count(list, json_object_size(ruled), "call rules for %zu compartment%s");
	add_count(list, checks, "%zu check%s");
	add_count(list, blocks, "%zu block%s");
	add_count(list, json_object_size(programs_in_use()), "views for %zu program%s");
	return list;
}

json_t *enforced_by(const struct kd_status *state)
{
	return state->mode == KD_ENFORCE ? protections_of(state) : json_array();
}

/* What is in force, as one sentence. */
const char *in_force(const struct kd_status *state)
{
	json_t *list;

	if (state->mode == KD_OFF)
		return "Nothing is enforced: no bundle is applied.";
	list = protections_of(state);
	if (!json_array_size(list))
		return "Nothing is enforced: " NO_RULE ".";
	if (state->mode == KD_AUDIT)
		return text("Nothing is enforced: these are only audited: %s.", joined(list));
	return text("Enforced: %s.", joined(list));
}

/* Why less is in force than `status --require` asks for, or NULL. */
const char *unmet(const struct kd_status *state, enum requirement wanted)
{
	if (wanted >= REQUIRE_AUDIT && state->mode == KD_OFF)
		return "protection is off";
	if (wanted >= REQUIRE_ENFORCE && state->mode == KD_AUDIT)
		return "the mode is audit, which blocks nothing";
	if (wanted >= REQUIRE_ENFORCE && !json_array_size(enforced_by(state)))
		return NO_RULE;
	if (wanted >= REQUIRE_COMPARTMENTS && state->gates_only)
		return "the bundle is applied gates-only, with no memory keys";
	if (wanted >= REQUIRE_KEYS && !uses_keys(state))
		return "the bundle is applied with software checks, and no memory keys";
	return NULL;
}
