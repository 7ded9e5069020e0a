// SPDX-License-Identifier: MIT
/* Software checks: whether a bundle can have them, and the copy modules that carry them. */
#include <errno.h>
#include <string.h>

#include "ctl.h"

bool uses_software(const struct kd_status *state)
{
	return state->mode != KD_OFF && !state->gates_only && state->software;
}

/* Is the module's compartment confined by software checks, alone or beside keys? */
bool has_software_checks(const struct kd_status *state, const struct kd_module *module)
{
	return uses_software(state) || (uses_keys(state) && module->is_always_checked);
}

/* The names of the compartments that software checks confine. */
json_t *checked_compartments(const struct kd_status *state)
{
	json_t *names = json_array();

	for (struct kd_module row = {}; !ask_monitor(KD_GET_MODULE, &row); row.index++)
		if (has_software_checks(state, &row) && !has_text(names, FIELD(row.compartment)))
			add_text(names, "%s", FIELD(row.compartment));
	return names;
}

bool is_copy(const char *module)
{
	return !strncmp(module, COPY_PREFIX, strlen(COPY_PREFIX)) && is_rewritten(module);
}

/* Why the bundle cannot be applied with software checks, or NULL. */
const char *lacks_copies(const struct bundle *bundle)
{
	const char *name;
	json_t *module;
	bool has_any = false;

	if (json_array_size(bundle_policy(bundle, "built_in")))
		return "software checks cannot confine built-in code";
	if (json_is_true(bundle_policy(bundle, "page_tables")))
		return "software checks cannot seal page tables";
	json_object_foreach(json_object_get(bundle->manifest, "modules"), name, module) {
		if (is_isolated(bundle, name) && !*string_at(module, "copy"))
			return text("%s cannot have software checks: %s", name,
				    string_at(module, "why_no_copy"));
		has_any |= is_isolated(bundle, name);
	}
	return has_any ? NULL
		       : "software checks confine only modules, and this bundle isolates none";
}

/* Load each copy that is needed, even if its module is not loaded yet. Adds them to `inserted`. */
enum status insert_copies(const struct bundle *bundle, json_t *inserted)
{
	enum status status = FINE;
	const char *name;
	json_t *module;

	json_object_foreach(json_object_get(bundle->manifest, "modules"), name, module) {
		const char *copy = string_at(module, "copy");
		bool is_needed =
			bundle->software || json_is_true(json_object_get(module, "software"));

		if (!status && *copy && is_needed && !is_loaded(copy) &&
		    !(status = insert(bundle, "copies", copy, "")))
			add_text(inserted, "%s", copy);
	}
	return status;
}

/* Software checks get a gatekeeper without the parts that serve keys. */
const char *gatekeeper_folder(const struct bundle *bundle)
{
	const json_t *files = json_object_get(bundle->manifest, "files");

	return bundle->software && json_object_get(files, "software/" GATEKEEPER ".ko") ? "software"
											: ".";
}

json_t *loaded_copies(void)
{
	return folders_of("/sys/module/" COPY_PREFIX "*/initstate");
}

/* Unload each of these copies that the gatekeeper does not hold. */
void remove_copies(const json_t *names)
{
	json_t *item;
	size_t i;

	json_array_foreach(names, i, item)
		if (is_copy(json_string_value(item)))
			remove_module(json_string_value(item));
}
