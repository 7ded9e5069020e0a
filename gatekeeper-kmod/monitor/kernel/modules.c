// SPDX-License-Identifier: GPL-2.0
/* Find a module by an address or by its name, and tell the gatekeeper's own from others. */
#include "kernel/modules.h"

/* The module at an address, or NULL. The caller must keep it from being unloaded. */
const union module *kd_module_of(ulong address)
{
	const union module *module;

	__rcu_read_lock();
	module = __module_address(address);
	__rcu_read_unlock();
	return module;
}

/* The module of this name, if it is live. It stays loaded for as long as kd_lock is held. */
const union module *kd_find_live(const char *name)
{
	const union module *found = NULL;

	mutex_lock(&module_mutex);
	kd_list_for_each(module, const union module, &modules, list)
		if (module->state == ENUM__module_state__MODULE_STATE_LIVE &&
		    !strcmp(module->name, name))
			found = module;
	mutex_unlock(&module_mutex);
	return found;
}

bool kd_is_others_livepatch(const union module *module)
{
	return is_livepatch(module) && strcmp(module->name, KD_KPATCH_NAME);
}
