// SPDX-License-Identifier: MIT
/* Software checks: whether a bundle can have them, and the copy modules that carry them. */
#include <errno.h>
#include <string.h>

#include "ctl.h"

bool uses_software(const struct kd_status *state)
{
	return state->mode != KD_OFF && !state->gates_only && state->software;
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

/* Load the copy of each isolated module, so that a module that is loaded later finds its own. */
enum status insert_copies(const struct bundle *bundle)
{
	enum status status = FINE;
	const char *name;
	json_t *module;

	json_object_foreach(json_object_get(bundle->manifest, "modules"), name, module)
		if (is_isolated(bundle, name) && !is_loaded(string_at(module, "copy")))
			status = status ?: insert(bundle, "copies", string_at(module, "copy"), "");
	return status;
}

/* Unload each copy that the gatekeeper does not hold. */
void remove_copies(void)
{
	json_t *loaded = folders_of("/sys/module/" COPY_PREFIX "*/initstate"), *item;
	size_t i;

	json_array_foreach(loaded, i, item)
		if (is_copy(json_string_value(item)))
			remove_module(json_string_value(item));
}
