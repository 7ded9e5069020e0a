// SPDX-License-Identifier: GPL-2.0
/* Check the switch gate table, and look things up in it. It never changes afterwards. */
#include "monitor.h"

#define KEY_COUNT 16

struct kd_sgt kd_sgt;

static const char *check_compartments(const struct kd_sgt *sgt)
{
	u32 used = 0;

	kd_for_each(compartment, sgt->compartments, sgt->compartments_end) {
		u32 key = compartment->key;
		u32 closed = KD_RIGHTS_CORE | KD_WRITE_DISABLE(KD_KEY_CORE);

		if (key < KD_KEY_FIRST_COMPARTMENT || key >= KEY_COUNT || used >> key & 1)
			return "a compartment has no key of its own";
		used |= 1u << key;
		for (u32 other = KD_KEY_FIRST_COMPARTMENT; other < KEY_COUNT; other++)
			if (other != key)
				closed |= KD_WRITE_DISABLE(other);
		if (compartment->rights != closed || compartment->name[KD_NAME_SIZE - 1])
			return "a compartment has the wrong rights";
	}
	return NULL;
}

static const char *check_modules(const struct kd_sgt *sgt)
{
	kd_for_each(module, sgt->modules, sgt->modules_end) {
		const struct kd_sgt_gate *gates = sgt->gates + module->first_gate;
		u32 next = 0;

		if (module->name[KD_NAME_SIZE - 1] ||
		    module->compartment >= sgt->compartments_end - sgt->compartments ||
		    !module->gates || module->gates > sgt->gates_end - gates || gates->offset)
			return "a module's row is out of range";
		kd_for_each(gate, gates, gates + module->gates) {
			if (gate->offset < next || gate->offset >= module->gates_size ||
			    gate->kind > KD_GATE_SWITCH)
				return "a module's gates are out of order";
			next = gate->offset + 1;
		}
	}
	return NULL;
}

/* Returns what is wrong with the table, or NULL. */
const char *kd_sgt_load(const void *data, ulong size)
{
	const struct kd_sgt_header *header = data;
	const ulong checked = offsetof(struct kd_sgt_header, compartments);
	struct kd_sgt sgt;

	if (size < sizeof(*header) || header->magic != KD_SGT_MAGIC)
		return "it is not a gate table";
	if (header->format != KD_SGT_FORMAT)
		return "its format is unknown";
	if (header->size != size || header->crc != ~crc32_le(~0u, data + checked, size - checked))
		return "its checksum is wrong";

	sgt.compartments = (const void *)(header + 1);
	sgt.compartments_end = sgt.compartments + header->compartments;
	sgt.modules = (const void *)sgt.compartments_end;
	sgt.modules_end = sgt.modules + header->modules;
	sgt.gates = (const void *)sgt.modules_end;
	sgt.gates_end = sgt.gates + header->gates;
	sgt.grants = (const void *)sgt.gates_end;
	sgt.grants_end = sgt.grants + header->grants;
	if ((const void *)sgt.grants_end != data + size || header->modules > KD_MAX_MODULES)
		return "its counts do not fit its size";

	kd_sgt = sgt;
	return check_compartments(&sgt) ?: check_modules(&sgt);
}

const struct kd_sgt_module *kd_sgt_find(const char *name)
{
	kd_for_each(module, kd_sgt.modules, kd_sgt.modules_end)
		if (!strcmp(module->name, name))
			return module;
	return NULL;
}

const char *kd_rights_name(u32 rights)
{
	kd_for_each(compartment, kd_sgt.compartments, kd_sgt.compartments_end)
		if (compartment->rights == rights)
			return compartment->name;
	return "core";
}

const char *kd_key_name(u32 key)
{
	kd_for_each(compartment, kd_sgt.compartments, kd_sgt.compartments_end)
		if (compartment->key == key)
			return compartment->name;
	return key == KD_KEY_CODE ? "code" : key == KD_KEY_MONITOR ? "monitor" : "core";
}
