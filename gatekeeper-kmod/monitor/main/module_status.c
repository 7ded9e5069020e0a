// SPDX-License-Identifier: GPL-2.0
/* Describe an isolated module for kofferdam-ctl. */
#include "pks/vkeys/vkeys.h"
#include "state/copies.h"
#include "state/state.h"
#include "heap/pools.h"
#include "heap/strict/private.h"
#include "report/violations.h"
#include "rules/rules.h"
#include "main/main.h"

_Static_assert(ARRAY_SIZE((struct kd_module){}.writers) == KD_MAX_NAMED_WRITERS, "abi.h disagrees");

static u32 others_with(u32 key)
{
	u32 found = 0;

	kd_for_each(other, kd_sgt.compartments, kd_sgt.compartments_end)
		if (other->opened & KD_WRITE_DISABLE(key) && !kd_owns(other, key))
			found |= 1 << (other - kd_sgt.compartments);
	return found;
}

static void describe_policy(struct kd_module *module, const struct kd_sgt_module *row)
{
	const struct kd_policy *policy = kd_rules->policy;

	module->response = policy->compartments[row->compartment].response;
	module->refuses_doubtful = policy->compartments[row->compartment].refuses_doubtful;
	module->restricted = policy->compartments[row->compartment].is_restricted;
	kd_for_each_row(writer, policy->listed, policy->compartments[row->compartment].writers)
		module->writers[module->writer_count++] = *writer;
	module->private_heap =
		kd_rules->keys && policy->compartments[row->compartment].private_heap;
	kd_for_each_key(key, kd_compartment_of(row)) {
		module->pool_bytes += kd_pool_bytes(key);
		if (!kd_is_vkey(key))
			module->sharers[key] = others_with(key);
	}
	if (kd_strict_is_on() && kd_has_strict_level(row)) {
		module->open_key = kd_compartment_of(row)->open_key;
		module->is_hidden = !!(KD_RIGHTS_CORE & KD_ACCESS_DISABLE(module->key));
		module->stacks = kd_stacks_count(kd_compartment_of(row));
	}
	module->quarantined = kd_is_quarantined(row->compartment);
	for (u32 i = 0; i < row->exits.count; i++)
		module->denied_calls += !!kd_policy_denial(policy, row->exits.first + i);
	kd_for_each_row(entry, kd_sgt.entries, row->entries)
		module->failing_entries +=
			entry->site != KD_NO_SITE && kd_policy_fails(policy, entry);
}

/* Needs kd_lock. */
bool kd_get_module(struct kd_module *module)
{
	const struct kd_sgt_module *row = kd_sgt.modules + module->index;
	struct kd_search search = { .module = row };

	if (row >= kd_sgt.modules_end)
		return false;
	*module = (struct kd_module){
		.index = module->index,
		.key = kd_compartment_of(row)->key,
		.presence = kd_loaded(row)->presence,
		.number = row->compartment,
		.response = KD_KILL,
		.entries = row->entries.count,
		.is_always_checked = kd_is_always_checked(row),
	};
	if (kd_is_vkey(module->key)) {
		module->is_vkey = true;
		module->key = kd_keyed ? kd_vkey_key(module->key) : KD_KEY_EVICTED;
	}
	memcpy(module->name, row->name, KD_NAME_SIZE);
	memcpy(module->compartment, kd_compartment_of(row)->name, KD_NAME_SIZE);
	if (kd_rules)
		describe_policy(module, row);
	if (module->presence == KD_ABSENT && kd_find_live(row->name))
		module->presence = KD_UNCONFINED;
	module->runs_copy = kd_copy_in_use(row) != NULL;
	if (module->runs_copy || (module->presence == KD_ATTACHED && kd_is_armed()))
		kd_find_inside(&search);
	module->tasks_inside = search.count;
	memcpy(module->task_inside, search.first, KD_NAME_SIZE);
	if (module->presence != KD_ATTACHED)
		return true;
	module->ungated_calls = kd_ungated_calls(row);
	module->is_built_in = row->is_built_in;
	kd_for_each_row(entry, kd_sgt.entries, row->entries)
		module->unhooked_entries += entry->site == KD_NO_SITE;
	return true;
}
