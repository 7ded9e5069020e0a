// SPDX-License-Identifier: MIT
/* What is in force. All of it comes from the gatekeeper, so this works without the bundle. */
#include <stdio.h>
#include <string.h>

#include "ctl.h"

static const char *const modes[] = { "off", "audit", "enforce" };
static const char *const kpatch_states[] = { "absent", "enabled", "replaced" };

static const char *const areas[] = { "kernel",	"isolated",  "monitor",
				     "outside", "generated", "trampoline" };
static const char *const reasons[] = {
	[KD_NO_REASON] = "it has appeared since apply; run apply again to mend it",
	[KD_BRING_UP] = "a CPU that is coming up runs it before it has a stack",
	[KD_IDENTITY_MAPPED] = "a CPU that is going down runs it where the monitor is not mapped",
	[KD_NO_GUARD_FITS] = "there is no room for a guard",
	[KD_INTENDED] = "the code means this instruction, and no plan guards it",
	[KD_UNKNOWN_CODE] = "there is no safe way to tell where the instructions around it start",
	[KD_KERNELS_SITE] = "the kernel patches this instruction, or looks it up by its address",
	[KD_NO_TACTIC] =
		"its instructions are too short to move, or of a kind that cannot be moved",
	[KD_NO_SLOT] = "the monitor has no room left for moved instructions",
};

/* The most that this release gives. docs/security.md has the details. */
static const struct invariant {
	const char *name, *title;
	bool provided;
	const char *shortfall;
} invariants[] = {
	{ "I1", "data integrity", true,
	  "static data is closed but for grants, such as init_task and init_net; heaps and stacks are open" },
	{ "I1.1", "page tables", false, "page tables have no key of their own" },
	{ "I2", "execute-only code", true,
	  "code has its key, but listed kernel functions read and patch it, and I1.1 is off" },
	{ "I3", "gates", true,
	  "crossings are gated, but arguments and return addresses are not checked" },
	{ "I4", "privileged instructions", true,
	  "they are removed or guarded, but for the sequences listed; a hijacked module can still run a whole gate" },
	{ "I5", "credentials", false, "credentials and security state have no key of their own" },
	{ "I6", "aliases", true, "the direct map has the keys; later mappings and DMA do not" },
	{ "I7", "system call views", false, "programs are not confined" },
	{ "I8", "stock behaviour", true, "a revert leaves the taint flags, and large pages split" },
};

/* Ways in which less is in force than was applied. */
static json_t *problems_of(const struct kd_status *state)
{
	const struct {
		unsigned long count;
		const char *what;
	} faults[] = {
		{ state->cpus - state->cpus_with_keys, "CPUs do not enforce the keys" },
		{ state->changed_sites,
		  "of the monitor's patches to the kernel have been overwritten" },
		{ state->unkeyed_code_pages, "pages of code can be read" },
		{ state->key_failures, "ranges of pages could not be given their key" },
	};
	json_t *problems = json_array();

	if (state->stepped_down)
		json_array_append_new(
			problems,
			json_string("protection has stepped down for a livepatch; see events"));
	for (size_t i = 0; i < ARRAY_SIZE(faults); i++)
		if (faults[i].count)
			json_array_append_new(
				problems, json_sprintf("%lu %s", faults[i].count, faults[i].what));
	return problems;
}

static json_t *invariants_of(const struct kd_status *state)
{
	const char *off = NULL;
	json_t *all = json_object();

	if (state->mode == KD_OFF)
		off = "protection is off";
	else if (state->mode == KD_AUDIT)
		off = "violations are only logged";
	else if (state->cpus != state->cpus_with_keys)
		off = "not every CPU enforces the keys";
	for (size_t i = 0; i < ARRAY_SIZE(invariants); i++) {
		const struct invariant *item = &invariants[i];

		json_object_set_new(all, item->name,
				    json_pack("{s:s,s:s,s:s}", "title", item->title, "state",
					      item->provided && !off ? "partial" : "off", "reason",
					      item->provided && off ? off : item->shortfall));
	}
	return all;
}

static json_t *compartments_in_use(void)
{
	json_t *all = json_object();

	for (struct kd_module row = {}; !ask_monitor(KD_GET_MODULE, &row); row.index++) {
		if (!json_object_get(all, row.compartment))
			json_object_set_new(all, row.compartment,
					    json_pack("{s:i,s:s,s:{}}", "key", row.key, "level",
						      "guarded", "modules"));
		json_object_set_new(
			json_object_get(json_object_get(all, row.compartment), "modules"), row.name,
			json_pack("{s:b}", "loaded", row.loaded));
	}
	return all;
}

static json_t *sequences_of(const struct kd_status *state)
{
	json_t *listed = json_array();

	for (struct kd_sequence row = {};
	     state->mode != KD_OFF && !ask_monitor(KD_GET_SEQUENCE, &row); row.address++)
		json_array_append_new(listed,
				      json_pack("{s:o,s:s,s:s,s:s}", "address",
						json_sprintf("%#lx", row.address), "place",
						printable(row.place, sizeof(row.place)), "area",
						areas[row.area], "reason", reasons[row.reason]));
	/* With protection off, nobody has counted. */
	return json_pack("{s:o,s:I,s:I,s:o}", "left",
			 state->mode == KD_OFF ? json_null()
					       : json_integer(json_array_size(listed)),
			 "patched", state->patched, "mended", state->mended, "listed", listed);
}

static void print_sequences(const json_t *sequences)
{
	const json_t *listed = json_object_get(sequences, "listed");
	json_t *item;
	size_t i;

	if (json_is_null(json_object_get(sequences, "left")))
		return;
	printf("\nSensitive sequences: %zu left; %lld patches from the plan, %lld made at run time.\n",
	       json_array_size(listed), json_integer_value(json_object_get(sequences, "patched")),
	       json_integer_value(json_object_get(sequences, "mended")));
	json_array_foreach(listed, i, item)
		printf("  %s (%s): %s\n", string_at(item, "place"), string_at(item, "area"),
		       string_at(item, "reason"));
}

static json_t *counters_of(const struct kd_status *state)
{
	return json_pack("{s:I,s:I,s:I,s:I,s:I,s:I,s:I}", "violations", state->violations,
			 "pkrs_writes", state->pkrs_writes, "raises", state->raises, "single_steps",
			 state->steps, "compartment_interrupts", state->interrupts,
			 "compartment_nmis", state->nmis, "compartment_task_switches",
			 state->switches);
}

static void print_status(const json_t *report)
{
	const char *name, *module_name;
	json_t *item, *module;
	size_t i;

	printf("Mode: %s. Runtime kpatch: %s.\n", string_at(report, "mode"),
	       string_at(report, "kpatch"));
	json_array_foreach(json_object_get(report, "problems"), i, item)
		printf("PROBLEM: %s\n", json_string_value(item));
	puts("\nInvariants:");
	json_object_foreach(json_object_get(report, "invariants"), name, item)
		printf("  %-4s %-23s %-7s %s\n", name, string_at(item, "title"),
		       string_at(item, "state"), string_at(item, "reason"));
	if (!is_loaded(GATEKEEPER))
		return;
	puts("\nCompartments:");
	json_object_foreach(json_object_get(report, "compartments"), name, item) {
		printf("  %-20s key %-2lld %s ", name,
		       json_integer_value(json_object_get(item, "key")), string_at(item, "level"));
		json_object_foreach(json_object_get(item, "modules"), module_name, module)
			printf(" %s%s", module_name,
			       json_is_true(json_object_get(module, "loaded")) ? ""
									       : " (not loaded)");
		putchar('\n');
	}
	print_sequences(json_object_get(report, "sequences"));
	puts("\nCounters:");
	json_object_foreach(json_object_get(report, "counters"), name, item)
		printf("  %-26s %lld\n", name, json_integer_value(item));
}

enum status command_status(const struct options *options)
{
	struct kd_status state = {};
	int error = is_loaded(GATEKEEPER) ? ask_monitor(KD_GET_STATUS, &state) : 0;
	json_t *problems = problems_of(&state), *report;

	if (error)
		return fail(
			FAILED,
			"the gatekeeper does not answer (%s); use the kofferdam-ctl of the bundle that was applied",
			strerror(error));
	report = json_pack("{s:i,s:s,s:s,s:O,s:o,s:o,s:o,s:o}", "format", FORMAT, "mode",
			   modes[state.mode], "kpatch", kpatch_states[state.kpatch], "problems",
			   problems, "invariants", invariants_of(&state), "compartments",
			   compartments_in_use(), "sequences", sequences_of(&state), "counters",
			   counters_of(&state));
	if (options->json)
		print_json(report);
	else
		print_status(report);
	return json_array_size(problems) ? FAILED : FINE;
}
