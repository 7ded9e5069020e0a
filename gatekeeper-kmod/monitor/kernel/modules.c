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

union find_symbol_arg {
	BYTES(SIZE__find_symbol_arg);
	MEMBER(find_symbol_arg, name, const char *);
	MEMBER(find_symbol_arg, gplok, bool);
	MEMBER(find_symbol_arg, sym, const s32 *);
};

/* The address of an exported symbol, or 0 if nothing exports it. Needs module_mutex. */
ulong kd_find_export(const char *name)
{
#if ARGUMENTS__find_symbol == 1
	bool find_symbol(union find_symbol_arg * argument);
	union find_symbol_arg argument = {};
	const s32 *row;

	argument.name = name;
	argument.gplok = true;
	row = find_symbol(&argument) ? argument.sym : NULL;
#else
	const s32 *find_symbol(const char *, void *owner, void *crc, void *licence, bool gpl,
			       bool warn);
	const s32 *row = find_symbol(name, NULL, NULL, NULL, true, false);
#endif
	return row ? (ulong)row + *row : 0;
}
