// SPDX-License-Identifier: GPL-2.0
/* Check the switch gate table, and look things up in it. It never changes afterwards. */
#include "tables/sgt.h"

struct kd_sgt kd_sgt;

static bool is_fingerprint(const struct kd_sgt *sgt, ulong at)
{
	while (at < (ulong)(sgt->pool_end - sgt->pool)) {
		u8 step = sgt->pool[at++];

		if (step >> KD_COUNT_BITS != KD_STEP_CHECK)
			continue;
		if (step % (1 << KD_COUNT_BITS))
			return true;
		at += sizeof(u32);
	}
	return false;
}

static bool is_sound_form(const struct kd_sgt *sgt, const struct kd_sgt_form *form)
{
	u32 next = 0;

	if (!form->gates.count || !kd_rows_fit(form->gates, sgt->gates_end - sgt->gates) ||
	    sgt->gates[form->gates.first].offset || !is_fingerprint(sgt, form->fingerprint) ||
	    !is_fingerprint(sgt, form->init_fingerprint))
		return false;
	kd_for_each_row(gate, sgt->gates, form->gates) {
		if (gate->offset < next || gate->offset >= form->gates_size ||
		    gate->kind > KD_GATE_SWITCH ||
		    (gate->kind != KD_GATE_ENTRY && gate->exit > KD_EXITS))
			return false;
		next = gate->offset + 1;
	}
	return true;
}

static const char *check_modules(const struct kd_sgt *sgt)
{
	kd_for_each(module, sgt->modules, sgt->modules_end) {
		if (module->name[KD_NAME_SIZE - 1] ||
		    module->build_id.size > sizeof(module->build_id.bytes) ||
		    module->compartment >= sgt->compartments_end - sgt->compartments ||
		    !kd_rows_fit(module->exits, KD_EXITS) ||
		    !kd_rows_fit(module->entries, KD_ENTRIES) ||
		    !kd_rows_fit(module->routines, KD_ROUTINES) ||
		    !kd_rows_fit(module->calls, KD_CALLS) ||
		    !kd_rows_fit(module->named_grants, KD_NAMED_GRANTS))
			return "a module's row is out of range";
		if (!is_sound_form(sgt, &module->rewritten) ||
		    !is_sound_form(sgt, &module->attached))
			return "a module's gates are out of order";
	}
	return NULL;
}

static bool is_name(const struct kd_sgt *sgt, u32 name)
{
	ulong size = sgt->pool_end - sgt->pool;

	return name < size && strnlen(sgt->pool + name, size - name) < size - name;
}

static const char *check_rows(const struct kd_sgt *sgt)
{
	kd_for_each(module, sgt->modules, sgt->modules_end)
		kd_for_each(data, module->data, module->data + KD_DATA_SECTIONS)
			if (!is_name(sgt, data->anchor) ||
			    !kd_rows_fit(data->closed, sgt->closed_end - sgt->closed))
				return "a data section is out of range";
	kd_for_each(exit, sgt->exits, sgt->exits_end)
		if (!is_name(sgt, exit->name) || exit->key >= KD_OWNERS ||
		    exit->module >= sgt->modules_end - sgt->modules ||
		    (exit->way && exit->allocator + 1 > KD_ALLOCATORS))
			return "an exit is out of range";
	kd_for_each(entry, sgt->entries, sgt->entries_end)
		if (!is_name(sgt, entry->name))
			return "an entry is out of range";
	kd_for_each(call, sgt->calls, sgt->calls_end)
		if (call->exit >= sgt->exits_end - sgt->exits ||
		    call->opcode_size > sizeof(call->opcode))
			return "a call is out of range";
	kd_for_each(grant, sgt->named_grants, sgt->named_grants_end)
		if (!is_name(sgt, grant->name))
			return "a grant is out of range";
	kd_for_each(routine, sgt->routines, sgt->routines_end)
		if (!is_name(sgt, routine->name) || routine->key >= KD_KEYS)
			return "a function is out of range";
	return NULL;
}

/* These two return what is wrong with a table, or NULL. */
const char *kd_table_check(const void *data, ulong size, u32 magic, u32 format)
{
	const struct kd_table_header *header = data;

	if (size < sizeof(*header) || header->magic != magic)
		return "it is not a table of this kind";
	if (header->format != format)
		return "its format is unknown";
	if (header->size != size ||
	    header->crc != ~crc32_le(~0u, header + 1, size - sizeof(*header)))
		return "its checksum is wrong";
	return NULL;
}

const char *kd_sgt_load(const void *data, ulong size)
{
	const char *problem = kd_table_check(data, size, KD_SGT_MAGIC, KD_SGT_FORMAT);
	const u32 *count = data + sizeof(struct kd_table_header);
	const void *at = count + KD_SGT_ARRAY_COUNT;
	struct kd_sgt *table = &kd_sgt;

	if (problem)
		return problem;
	if (at > data + size)
		return "it is cut short";
	KD_SGT_ARRAYS(KD_TAKE_ARRAY)
	table->pool = at;
	table->pool_end = data + size;
	if (at > data + size || table->modules_end - table->modules != KD_MODULES ||
	    table->compartments_end - table->compartments != KD_COMPARTMENTS ||
	    table->exits_end - table->exits != KD_EXITS ||
	    table->entries_end - table->entries != KD_ENTRIES ||
	    table->calls_end - table->calls != KD_CALLS ||
	    table->routines_end - table->routines != KD_ROUTINES ||
	    table->named_grants_end - table->named_grants != KD_NAMED_GRANTS)
		return "its counts do not fit its size";
	return check_modules(table) ?: check_rows(table);
}

const struct kd_sgt_module *kd_sgt_find(const char *name)
{
	kd_for_each(module, kd_sgt.modules, kd_sgt.modules_end)
		if (!strcmp(module->name, name))
			return module;
	return NULL;
}

const char *kd_compartment_name(u32 number)
{
	return number < kd_core_number() ? kd_sgt.compartments[number].name : "core";
}
