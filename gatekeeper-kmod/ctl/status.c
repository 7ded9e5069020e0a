// SPDX-License-Identifier: MIT
/* The status command. Its data comes from the gatekeeper, so it works without the bundle. */
#include <string.h>

#include "ctl.h"

static const char *const modes[] = { "off", "audit", "enforce" };
static const char *const kpatch_states[] = { "absent", "enabled", "replaced" };
static const char *const presences[] = { "absent", "rewritten", "attached", "unconfined" };

static const char *const areas[] = { "kernel",	  "isolated",	"monitor", "outside",
				     "generated", "trampoline", "attached" };
static const char *const reasons[] = {
	[KD_NO_REASON] = "it has appeared since apply; run apply again to rewrite it",
	[KD_BRING_UP] = "a CPU that is coming up runs it before it has a stack",
	[KD_IDENTITY_MAPPED] = "a CPU that is going down runs it where the monitor is not mapped",
	[KD_NO_GUARD_FITS] = "there is no room for a guard",
	[KD_INTENDED] = "the code really uses this instruction, and the bundle has no guard for it",
	[KD_UNKNOWN_CODE] = "there is no safe way to tell where the instructions around it start",
	[KD_KERNELS_SITE] = "the kernel patches this instruction, or looks it up by its address",
	[KD_NO_TACTIC] =
		"its instructions are too short to move, or of a kind that cannot be moved",
	[KD_NO_SLOT] = "the monitor has no room left for moved instructions",
	[KD_USER_TABLES] = "page-table isolation runs it where the monitor is not mapped",
};

static const char *doubtful_word(bool refuses)
{
	return refuses ? "refuse" : "report";
}

static json_t *share_of(json_int_t part, json_int_t whole)
{
	return whole ? json_real((double)part / whole) : json_null();
}

/* What a module has allocated since keys were enabled, with the unkeyed bytes by allocator. */
static json_t *heap_of(const struct kd_module *module)
{
	json_t *general = json_object(), *apart = json_object();
	json_int_t bytes = 0, keyed = 0, closed = 0, all = 0;
	/* The gatekeeper lists allocators in module order, so each call resumes the last one. */
	static struct kd_allocator row;

	for (; !ask_monitor(KD_GET_ALLOCATOR, &row) &&
	       !strcmp(FIELD(row.module), FIELD(module->name));
	     row.index++) {
		json_t *sums = row.is_apart ? apart : general;
		json_int_t before = json_integer_value(json_object_get(sums, FIELD(row.function)));

		bytes += row.is_apart ? 0 : row.bytes;
		all += row.bytes;
		keyed += row.keyed;
		closed += row.never_escapes ? row.keyed : 0;
		if (row.bytes > row.keyed)
			json_object_set_new(sums, FIELD(row.function),
					    json_integer(before + row.bytes - row.keyed));
	}
	return json_pack("{s:I,s:I,s:o,s:I,s:o,s:o,s:o,s:o}", "allocated_bytes", bytes,
			 "keyed_bytes", keyed, "keyed_share", share_of(keyed, bytes),
			 "closed_bytes", closed, "closed_share", share_of(closed, bytes),
			 "overall_share", share_of(keyed, all), "general", general, "apart", apart);
}

static json_t *names_of(const unsigned int *numbers, unsigned int count)
{
	json_t *names = json_array();

	for (struct kd_module row = {}; count && !ask_monitor(KD_GET_MODULE, &row); row.index++)
		for (unsigned int i = 0; i < count; i++)
			if (numbers[i] == row.number && !has_text(names, FIELD(row.compartment)))
				add_text(names, "%s", FIELD(row.compartment));
	return names;
}

static json_t *sharers_of(unsigned int bits)
{
	unsigned int numbers[8 * sizeof(bits)], count = 0;

	for (; bits; bits &= bits - 1)
		numbers[count++] = __builtin_ctz(bits);
	return names_of(numbers, count);
}

static json_t *sharing_groups_of(const struct kd_module *row)
{
	json_t *sharing_groups = json_array();

	for (int key = 0; key < (int)(sizeof(row->sharers) / sizeof(*row->sharers)); key++)
		if (row->sharers[key])
			json_array_append_new(sharing_groups,
					      json_pack("{s:i,s:o}", "key", key, "shared_with",
							sharers_of(row->sharers[key])));
	return sharing_groups;
}

static json_t *describe_module(const struct kd_status *state, const struct kd_module *row)
{
	unsigned int presence = row->presence;
	json_t *module;

	/* An idle gatekeeper may not have noticed that a stock module was loaded. */
	if (state->mode == KD_OFF && presence == KD_ABSENT && is_loaded(FIELD(row->name)))
		presence = KD_UNCONFINED;
	module = json_pack("{s:b,s:s,s:i}", "loaded", presence != KD_ABSENT, "state",
			   WORD(presences, presence), "denied_calls", row->denied_calls);
	if (has_software_checks(state, row))
		json_object_set_new(module, "tasks_inside", json_integer(row->tasks_inside));
	if (uses_keys(state) || uses_software(state))
		json_object_set_new(module, "heap", heap_of(row));
	if (presence == KD_ATTACHED)
		json_object_update_new(module,
				       json_pack("{s:i,s:o}", "tasks_inside", row->tasks_inside,
						 "lacks", lacks_of(state, row)));
	return module;
}

static json_t *compartments_in_use(const struct kd_status *state)
{
	json_t *all = json_object();

	for (struct kd_module row = {}; !ask_monitor(KD_GET_MODULE, &row); row.index++) {
		const char *name = FIELD(row.compartment);

		if (!json_object_get(all, name))
			json_object_set_new(
				all, name,
				json_pack("{s:i,s:s,s:s,s:b,s:b,s:s,s:I,s:o,s:{}}", "key", row.key,
					  "level", row.open_key ? "strict" : "guarded",
					  "on_violation", response_word(row.response),
					  "quarantined", row.quarantined, "restricted",
					  row.restricted, "heap",
					  row.private_heap ? "private" : "general", "pool_bytes",
					  row.pool_bytes, "writable_by",
					  names_of(row.writers, row.writer_count), "modules"));
		json_object_set_new(json_object_get(all, name), "software",
				    json_boolean(has_software_checks(state, &row)));
		json_object_set_new(json_object_get(all, name), "borrows_keys",
				    json_boolean(row.is_vkey));
		json_object_set_new(json_object_get(all, name), "doubtful_writes",
				    json_string(doubtful_word(row.refuses_doubtful)));
		if (row.open_key)
			json_object_update_new(json_object_get(all, name),
					       json_pack("{s:i,s:s,s:i,s:o}", "shared_key",
							 row.open_key, "private_memory",
							 row.is_hidden ? "hidden" : "readable",
							 "stacks", row.stacks, "circles",
							 sharing_groups_of(&row)));
		json_object_set_new(json_object_get(json_object_get(all, name), "modules"),
				    FIELD(row.name), describe_module(state, &row));
	}
	return all;
}

static json_t *sequences_of(const struct kd_status *state)
{
	json_t *listed = json_array();

	for (struct kd_sequence row = {}; uses_keys(state) && !ask_monitor(KD_GET_SEQUENCE, &row);
	     row.address++)
		json_array_append_new(listed,
				      json_pack("{s:o,s:s,s:s,s:s}", "address",
						json_sprintf("%#lx", row.address), "place",
						FIELD(row.place), "area", WORD(areas, row.area),
						"reason", WORD(reasons, row.reason)));
	/* Without keys the monitor does not scan for sequences, so "left" is null. */
	return json_pack("{s:o,s:I,s:I,s:o}", "left",
			 !uses_keys(state) ? json_null() : json_integer(json_array_size(listed)),
			 "patched", state->patched, "mended", state->rewritten, "listed", listed);
}

static json_t *tables_of(const struct kd_status *state, const struct kd_tables *tables)
{
	if (!tables->checked)
		return json_null();
	return json_pack("{s:b,s:I,s:I,s:I}", "sealed", state->seals_tables, "checked",
			 tables->checked, "unkeyed", tables->unkeyed, "pool_bytes",
			 tables->pool_bytes);
}

static json_t *creds_of(const struct kd_creds *creds)
{
	if (!creds->tasks)
		return json_null();
	return json_pack("{s:I,s:I,s:I,s:I,s:I,s:I}", "tasks", creds->tasks, "unkeyed",
			 creds->unkeyed, "adopted", creds->adopted, "pool_bytes", creds->pool_bytes,
			 "openings", creds->openings, "faults", creds->faults);
}

static json_t *counters_of(const struct kd_status *state)
{
	return json_pack(
		"{s:I,s:I,s:I,s:I,s:I,s:I,s:I,s:I,s:I,s:I,s:I,s:I,s:I,s:I,s:I,s:I,s:I,s:I,s:I}",
		"violations", state->violations, "doubtful_accesses", state->doubtful_accesses,
		"doubtful_sites", state->doubtful_sites, "opened_data_pages",
		state->opened_data_pages, "opened_code_pages", state->opened_code_pages, "events",
		state->events, "dropped_events", state->dropped, "pkrs_writes", state->pkrs_writes,
		"raises", state->raises, "single_steps", state->steps, "checked_stores",
		state->stores, "compartment_interrupts", state->interrupts, "compartment_nmis",
		state->nmis, "compartment_task_switches", state->switches, "neighbour_writes",
		state->neighbour_writes, "table_writes", state->table_writes, "key_loans",
		state->key_loans, "parked_writes", state->evicted_writes, "slow_checks",
		state->slow_checks);
}

enum status command_status(const struct options *options)
{
	struct kd_status state;
	enum status status = read_state(&state);
	bool on = state.mode != KD_OFF;
	struct kd_tables tables = {};
	struct kd_creds creds = {};
	const char *lacking;
	json_t *report;

	if (status)
		return status;
	ask_monitor(KD_GET_TABLES, &tables);
	ask_monitor(KD_GET_CREDS, &creds);
	report = json_pack("{s:i,s:s,s:b,s:b,s:s?,s:s,s:s}", "format", FORMAT, "mode",
			   WORD(modes, state.mode), "gates_only", on && state.gates_only, "locked",
			   state.locked, "policy", on && *state.policy ? FIELD(state.policy) : NULL,
			   "on_sensitive", state.refuses_sensitive ? "refuse" : "report", "kpatch",
			   WORD(kpatch_states, state.kpatch));
	json_object_set_new(report, "software", json_boolean(uses_software(&state)));
	json_object_set_new(report, "profile", json_boolean(on && state.profile));
	json_object_set_new(report, "entry_code_readable", json_boolean(state.has_pti));
	json_object_set_new(report, "problems", problems_of(&state, &tables, &creds));
	if ((lacking = unmet(&state, options->requirement)))
		add_text(json_object_get(report, "problems"),
			 "less is in force than is required: %s", lacking);
	json_object_set_new(report, "in_force", json_string(in_force(&state)));
	json_object_set_new(report, "enforced", enforced_by(&state));
	json_object_set_new(report, "notes", notes_of(&state));
	json_object_set_new(report, "invariants", invariants_of(&state, creds.tasks));
	json_object_set_new(report, "compartments", compartments_in_use(&state));
	json_object_set_new(report, "outside",
			    json_pack("{s:s}", "doubtful_writes",
				      doubtful_word(state.outside_refuses_doubtful)));
	json_object_set_new(report, "rules", rules_in_use());
	json_object_set_new(report, "trusted", trusted_in_use());
	json_object_set_new(report, "sealed", seals_in_use());
	json_object_set_new(report, "page_tables", tables_of(&state, &tables));
	json_object_set_new(report, "credentials", creds_of(&creds));
	json_object_set_new(report, "views", views_of(&state));
	json_object_set_new(report, "iommu", json_string(iommu_state()));
	json_object_set_new(report, "sequences", sequences_of(&state));
	json_object_set_new(report, "counters", counters_of(&state));
	if (options->json)
		print_json(report);
	else
		print_status(report);
	return json_array_size(json_object_get(report, "problems")) ? FAILED : FINE;
}
