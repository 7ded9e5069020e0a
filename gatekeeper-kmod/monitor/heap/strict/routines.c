// SPDX-License-Identifier: GPL-2.0
/* Find the functions of strict modules, which identify grants and private objects. Any context. */
#include "pks/domain.h"
#include "state/in_force.h"
#include "state/loaded.h"
#include "heap/strict/private.h"

/* A module's last row stands for its static data, and for code that is in no function. */
const struct kd_sgt_routine *kd_rest_of(const struct kd_sgt_module *row)
{
	return &kd_sgt.routines[row->routines.first + row->routines.count - 1];
}

/* The function at an address; or NULL if that is in no strict module with these rights. */
const struct kd_sgt_routine *kd_routine_at(ulong address, u32 rights)
{
	const struct kd_sgt_module *row = kd_module_at(address);
	const struct kd_sgt_routine *routine;
	const struct kd_loaded *loaded;
	bool is_moved;
	u32 place;

	if (!row || !row->routines.count || kd_rights_of(row) != rights)
		return NULL;
	loaded = kd_loaded(row);
	if ((is_moved = kd_in_span(&loaded->moved, address)))
		place = address - loaded->moved.start;
	else if (kd_in_span(&loaded->text, address))
		place = address - loaded->text.start;
	else
		place = (address - loaded->init_text.start) | KD_IN_INIT;
	routine = &kd_sgt.routines[row->routines.first];
	for (u32 count = row->routines.count; count > 1; count -= count / 2)
		if ((is_moved ? routine[count / 2].moved : routine[count / 2].place) <= place)
			routine += count / 2;
	return is_moved || place - routine->place < routine->size ? routine : kd_rest_of(row);
}

const struct kd_sgt_routine *kd_routine_tagged(u32 key, u32 tag)
{
	kd_for_each(row, kd_sgt.modules, kd_sgt.modules_end)
		if (tag && kd_owns(kd_compartment_of(row), key))
			kd_for_each_row(routine, kd_sgt.routines, row->routines)
				if (routine->tag == tag)
					return routine;
	return NULL;
}

/* Does the analysis or the policy share this function's allocations with the core? */
bool kd_routine_shares(const struct kd_sgt_routine *routine)
{
	ulong flags = irq_save();
	const struct kd_rules *rules = load_acquire(kd_rules);
	bool shares = rules && kd_policy_shares(rules->policy, routine - kd_sgt.routines);

	irq_restore(flags);
	return shares || !kd_is_private_key(routine->key);
}
