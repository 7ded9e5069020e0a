// SPDX-License-Identifier: MIT
/* The status report, for people. */
#include <stdio.h>
#include <string.h>

#include "ctl.h"

static json_int_t number_at(const json_t *object, const char *key)
{
	return json_integer_value(json_object_get(object, key));
}

static bool flag_at(const json_t *object, const char *key)
{
	return json_is_true(json_object_get(object, key));
}

static void print_each(const char *prefix, const json_t *sentences)
{
	json_t *item;
	size_t i;

	json_array_foreach(sentences, i, item)
		printf("%s%s\n", prefix, json_string_value(item));
}

static void print_heap(json_t *heap)
{
	json_int_t bytes = number_at(heap, "allocated_bytes");
	const char *function;
	json_t *sum;

	/* Rounded down, so that 100% means all. */
	if (bytes)
		printf("      %lld%% of the %lld bytes that it has allocated were keyed, and %lld%% are protected from other compartments even if doubtful writes are allowed\n",
		       (json_int_t)(100.0 * number_at(heap, "keyed_bytes") / bytes), bytes,
		       (json_int_t)(100.0 * number_at(heap, "closed_bytes") / bytes));
	json_object_foreach(json_object_get(heap, "general"), function, sum)
		printf("      not keyed: %lld of them, by %s\n", json_integer_value(sum), function);
	json_object_foreach(json_object_get(heap, "apart"), function, sum)
		printf("      not keyed: %lld more, which the kernel keeps in its own memory, by %s\n",
		       json_integer_value(sum), function);
	if (json_object_size(json_object_get(heap, "apart")))
		printf("      with those, %d%% were keyed\n",
		       (int)(100 * json_real_value(json_object_get(heap, "overall_share"))));
}

static void print_module(const char *name, const json_t *module)
{
	printf("    %-18s %s", name,
	       flag_at(module, "loaded") ? string_at(module, "state") : "not loaded");
	if (number_at(module, "denied_calls"))
		printf("; denied calls: %lld", number_at(module, "denied_calls"));
	if (json_object_get(module, "tasks_inside"))
		printf("; tasks still inside: %lld", number_at(module, "tasks_inside"));
	putchar('\n');
	print_heap(json_object_get(module, "heap"));
	print_each("      - ", json_object_get(module, "lacks"));
}

static void print_compartments(const json_t *report)
{
	json_t *compartments = json_object_get(report, "compartments");
	bool gates_only = flag_at(report, "gates_only");
	const char *name, *module_name;
	json_t *item, *module;

	if (json_object_size(compartments))
		puts("\nCompartments:");
	json_object_foreach(compartments, name, item) {
		printf("  %-20s %s, on violation: %s%s%s\n", name,
		       gates_only ? "no key"
		       : flag_at(item, "software")
			       ? "software checks"
			       : text("%s %lld, %s",
				      flag_at(item, "borrows_keys") ? "takes turns on keys; now"
								    : "key",
				      number_at(item, "key"), string_at(item, "level")),
		       string_at(item, "on_violation"),
		       flag_at(item, "restricted") ? ", limited by can_call" : "",
		       flag_at(item, "quarantined") ? ", QUARANTINED" : "");
		if (!gates_only)
			printf("    heap: %s; pool: %lld KiB; doubtful writes: %s\n",
			       string_at(item, "heap"), number_at(item, "pool_bytes") / 1024,
			       string_at(item, "doubtful_writes"));
		if (json_object_get(item, "shared_key"))
			printf("    private memory: %s; key of its shared memory: %lld; stacks: %lld\n",
			       string_at(item, "private_memory"), number_at(item, "shared_key"),
			       number_at(item, "stacks"));
		for (size_t i = 0; i < json_array_size(json_object_get(item, "circles")); i++) {
			json_t *group = json_array_get(json_object_get(item, "circles"), i);

			print_names(text("    key %lld is shared with", number_at(group, "key")),
				    json_object_get(group, "shared_with"));
		}
		print_names("    writable by", json_object_get(item, "writable_by"));
		json_object_foreach(json_object_get(item, "modules"), module_name, module)
			print_module(module_name, module);
	}
}

/* rule_title() and rule_line() take a rule from status, or from a policy's summary. */
const char *rule_title(const json_t *rule)
{
	const char *module = string_at(rule, "module"), *subject = string_at(rule, "subject");

	return text("%s %s%s%s%s", string_at(rule, "kind"), subject, *subject ? " of " : "",
		    string_at(rule, "function"), *module ? text(" [%s]", module) : "");
}

const char *rule_line(const json_t *rule)
{
	const char *origin = string_at(rule, "origin");

	return text("%lld%s%s", number_at(rule, "line"), *origin ? " of policy.toml, from " : "",
		    origin);
}

void print_rules(const json_t *rules)
{
	json_t *rule;
	size_t i;

	json_array_foreach(rules, i, rule) {
		const char *state = string_at(rule, "state");

		if (!strcmp(state, "in_force"))
			state = "in force";
		else if (!strcmp(state, "waiting"))
			state = "waiting for its module";
		printf("  line %s: %s: %s; hits: %lld\n", rule_line(rule), rule_title(rule), state,
		       number_at(rule, "hits"));
	}
}

static void print_sequences(const json_t *sequences)
{
	const json_t *listed = json_object_get(sequences, "listed");
	json_t *item;
	size_t i;

	if (json_is_null(json_object_get(sequences, "left")))
		return;
	printf("\nSensitive sequences: %zu left; %lld patches from the bundle, %lld made at run time.\n",
	       json_array_size(listed), number_at(sequences, "patched"),
	       number_at(sequences, "mended"));
	json_array_foreach(listed, i, item)
		printf("  %s (%s): %s\n", string_at(item, "place"), string_at(item, "area"),
		       string_at(item, "reason"));
}

static void print_tables(const json_t *tables)
{
	if (!json_is_null(tables))
		printf("Page tables: %s; %lld checked, %lld with no key; pool: %lld KiB.\n",
		       flag_at(tables, "sealed") ? "sealed" : "protected from compartments",
		       number_at(tables, "checked"), number_at(tables, "unkeyed"),
		       number_at(tables, "pool_bytes") / 1024);
}

static void print_creds(const json_t *creds)
{
	if (!json_is_null(creds))
		printf("Credentials: sealed; %lld tasks checked, %lld with no key; pool: %lld KiB; "
		       "made writable %lld times, %lld faults.\n",
		       number_at(creds, "tasks"), number_at(creds, "unkeyed"),
		       number_at(creds, "pool_bytes") / 1024, number_at(creds, "openings"),
		       number_at(creds, "faults"));
}

static void print_views(const json_t *views)
{
	const char *name;
	json_t *item;

	if (json_is_null(views))
		return;
	printf("\nViews: %lld functions and %lld returns are checked; %lld functions are left out.\n",
	       number_at(views, "checked_functions"), number_at(views, "checked_returns"),
	       number_at(views, "unchecked_functions"));
	json_object_foreach(json_object_get(views, "programs"), name, item)
		printf("  %-20s %lld tasks; %lld system calls profiled; on violation: %s\n", name,
		       number_at(item, "tasks"), number_at(item, "profiled_calls"),
		       string_at(item, "on_violation"));
}

void print_status(const json_t *report)
{
	const json_t *rules = json_object_get(report, "rules");
	const char *name;
	json_t *item;

	printf("Mode: %s%s%s%s. Runtime kpatch: %s.\n", string_at(report, "mode"),
	       flag_at(report, "profile") && strcmp(string_at(report, "mode"), "audit")
		       ? ", profiling"
		       : "",
	       flag_at(report, "gates_only") ? ", gates-only"
	       : flag_at(report, "software") ? ", software checks"
					     : "",
	       flag_at(report, "locked") ? ", locked until reboot" : "",
	       string_at(report, "kpatch"));
	puts(string_at(report, "in_force"));
	if (*string_at(report, "policy"))
		printf("Policy: %s. Sensitive sequences in outside modules: %s.\n",
		       string_at(report, "policy"), string_at(report, "on_sensitive"));
	if (*string_at(report, "policy") && !flag_at(report, "gates_only") &&
	    !flag_at(report, "software"))
		printf("Doubtful writes by code outside the compartments: %s.\n",
		       string_at(json_object_get(report, "outside"), "doubtful_writes"));
	print_names("Trusted", json_object_get(report, "trusted"));
	print_names("Sealed", json_object_get(report, "sealed"));
	print_tables(json_object_get(report, "page_tables"));
	print_creds(json_object_get(report, "credentials"));
	print_each("PROBLEM: ", json_object_get(report, "problems"));
	print_each("Note: ", json_object_get(report, "notes"));
	puts("\nGuarantees:");
	json_object_foreach(json_object_get(report, "invariants"), name, item)
		printf("  %-23s %-7s %s\n", string_at(item, "title"), string_at(item, "state"),
		       string_at(item, "reason"));
	if (!is_loaded(GATEKEEPER))
		return;
	print_compartments(report);
	if (json_array_size(rules))
		puts("\nRules:");
	print_rules(rules);
	print_views(json_object_get(report, "views"));
	print_sequences(json_object_get(report, "sequences"));
	puts("\nCounters:");
	json_object_foreach(json_object_get(report, "counters"), name, item)
		printf("  %-26s %lld\n", name, json_integer_value(item));
}
