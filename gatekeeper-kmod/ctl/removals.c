// SPDX-License-Identifier: MIT
/* What a new policy would take away from an old one. Compares the output of resolve/summary.py. */
#include <stdlib.h>
#include <string.h>

#include "ctl.h"

static unsigned long word_of(const json_t *hex)
{
	return strtoul(json_string_value(hex) ?: "", NULL, 16);
}

static bool agree_on(const json_t *one, const json_t *other, const char *key)
{
	return json_equal(json_object_get(one, key), json_object_get(other, key));
}

/* Within one build, compare offsets: a function may have aliases, or share its name. */
static bool is_same_function(const json_t *one, const json_t *other)
{
	return agree_on(one, other, "module") &&
	       agree_on(one, other, agree_on(one, other, "build_id") ? "offset" : "function");
}

/* Do these ranges, which may overlap, cover every value from `low` to `high`? */
static bool holds(const json_t *ranges, unsigned long low, unsigned long high)
{
	for (bool advanced = true; advanced;) {
		json_t *range;
		size_t i;

		advanced = false;
		json_array_foreach(ranges, i, range) {
			unsigned long last = word_of(json_array_get(range, 1));

			if (low < word_of(json_array_get(range, 0)) || low > last)
				continue;
			if (last >= high)
				return true;
			low = last + 1;
			advanced = true;
		}
	}
	return false;
}

/* Do the `checks`, which all read what `rule` reads, together refuse all that it refuses? */
static bool refuse_as_much(const json_t *checks, const json_t *rule)
{
	unsigned long bits = word_of(json_object_get(rule, "forbidden"));
	json_t *refused = json_array(), *item;
	size_t i;

	json_array_foreach(checks, i, item) {
		/* A check that does not copy the value is weaker: the value can change later. */
		if (json_is_true(json_object_get(rule, "copied")) &&
		    !agree_on(rule, item, "copied"))
			return false;
		json_array_extend(refused, json_object_get(item, "refused"));
		bits &= ~word_of(json_object_get(item, "forbidden"));
	}
	json_array_foreach(json_object_get(rule, "refused"), i, item)
		if (!holds(refused, word_of(json_array_get(item, 0)),
			   word_of(json_array_get(item, 1))))
			return false;
	/* A value with any of the remaining bits set is at least the lowest of those bits. */
	return !bits || holds(refused, bits & -bits, -1UL);
}

/* Whether the new rules leave a rule "removed" or "weakened". NULL if they refuse as much. */
static const char *fate_of(const json_t *rule, const json_t *new_rules)
{
	bool is_block = !strcmp(string_at(rule, "kind"), "block");
	json_t *checks = json_array(), *other;
	size_t i;

	json_array_foreach(new_rules, i, other) {
		if (!is_same_function(rule, other))
			continue;
		if (!strcmp(string_at(other, "kind"), "block"))
			return NULL;
		if (is_block || agree_on(rule, other, "reading"))
			json_array_append(checks, other);
	}
	if (!json_array_size(checks))
		return "removed";
	return is_block || !refuse_as_much(checks, rule) ? "weakened" : NULL;
}

static void add_removal(json_t *removals, const char *kind, const char *description)
{
	json_t *item = json_pack("{s:s,s:o}", "kind", kind, "description",
				 json_printable(description, strlen(description)));
	json_t *other;
	size_t i;

	json_array_foreach(removals, i, other)
		if (json_equal(item, other))
			return;
	json_array_append_new(removals, item);
}

/* For each title in both `lists` and `titles`: the names that `lists` has and `others` lacks. */
static void add_differences(json_t *removals, json_t *lists, const json_t *others,
			    const json_t *titles)
{
	const char *title;
	json_t *names, *name;
	size_t i;

	json_object_foreach(lists, title, names) {
		json_t *missing = json_array();

		json_array_foreach(names, i, name)
			if (json_is_string(name) &&
			    !has_text(json_object_get(others, title), json_string_value(name)))
				json_array_append(missing, name);
		if (json_array_size(missing) && json_object_get(titles, title))
			add_removal(removals, "other", text("%s: %s", title, joined(missing)));
	}
}

static void add_removals(json_t *removals, const json_t *old, const json_t *new)
{
	json_t *limits = json_object_get(old, "limits"), *rule;
	json_t *permissions = json_object_get(old, "permissions");
	const char *fate;
	size_t i;

	json_array_foreach(json_object_get(old, "rules"), i, rule)
		if ((fate = fate_of(rule, json_object_get(new, "rules"))))
			add_removal(
				removals, string_at(rule, "kind"),
				text("%s: %s (line %s)", fate, rule_title(rule), rule_line(rule)));
	add_differences(removals, limits, json_object_get(new, "limits"), limits);
	add_differences(removals, json_object_get(new, "permissions"), permissions, permissions);
}

/* What applying the bundle would take away from the policy in force, even one that is audited. */
json_t *removals_by_apply(const struct bundle *bundle)
{
	json_t *removals = json_array();
	struct kd_status state = {};

	if (!bundle_policy(bundle, "summary"))
		return removals;
	add_removals(removals, summary_in_use(), bundle_policy(bundle, "summary"));
	if (bundle->gates_only && !ask_monitor(KD_GET_STATUS, &state) && uses_keys(&state))
		add_removal(removals, "other", "switched off: the memory keys, and so all seals");
	if (bundle->gates_only && uses_software(&state))
		add_removal(removals, "other", "switched off: the software checks");
	return removals;
}

static bool has_rules_for(const struct bundle *bundle, const json_t *function)
{
	json_t *other;
	size_t i;

	json_array_foreach(bundle_policy(bundle, "functions"), i, other)
		if (agree_on(function, other, "module") && agree_on(function, other, "function"))
			return true;
	return false;
}

/* An installed bundle replaces both the policy in force and the bundle installed before it. */
json_t *removals_by_install(const struct bundle *bundle, const char *folder)
{
	struct bundle old = { .manifest =
				      json_load_file(text("%s/manifest.json", folder), 0, NULL) };
	json_t *removals = removals_by_apply(bundle), *function;
	size_t i;

	add_removals(removals, bundle_policy(&old, "summary"), bundle_policy(bundle, "summary"));
	/* A manifest with no summary still names the functions that have rules. */
	if (!bundle_policy(&old, "summary"))
		json_array_foreach(bundle_policy(&old, "functions"), i, function)
			if (!has_rules_for(bundle, function))
				add_removal(removals, "check",
					    text("removed: all rules on %s",
						 string_at(function, "function")));
	return removals;
}

/* Why these removals need --allow-removal, or NULL if they do not. */
const char *forbidden_removals(const json_t *removals)
{
	json_t *rules = json_array(), *item;
	size_t i;

	json_array_foreach(removals, i, item)
		if (strcmp(string_at(item, "kind"), "other"))
			json_array_append(rules, json_object_get(item, "description"));
	if (!json_array_size(rules))
		return NULL;
	return text(
		"this bundle would take away checks or blocks: %s; make it with their policy as one more --policy, or give --allow-removal",
		joined(rules));
}

void print_removals(const char *title, const json_t *removals)
{
	json_t *item;
	size_t i;

	if (json_array_size(removals))
		printf("%s:\n", title);
	json_array_foreach(removals, i, item)
		printf("  %s\n", string_at(item, "description"));
}
