// SPDX-License-Identifier: GPL-2.0
/* Relate the addresses in a copy to those in its original. */
#include "state/copies.h"

struct kd_copy kd_copies[KD_MODULES + 1];
bool kd_has_copies;

/*
 * For an address in a copy, the one in the original. That is exact for a return address, which the
 * address of a store on the slow path is too.
 */
ulong kd_copy_origin(ulong address)
{
	ulong flags = irq_save();
	const struct kd_sgt_module *row = kd_module_at(address);
	const struct kd_copy_descriptor *copy = row ? kd_copy_in_use(row) : NULL;

	if (copy && address - copy->text < copy->text_size) {
		const struct kd_copy_pair *origin = kd_origins(copy);
		u32 offset = address - copy->text;
		ulong start;

		for (u32 count = copy->origins; count > 1; count -= count / 2)
			if (origin[count / 2].copy <= offset)
				origin += count / 2;
		if ((start = kd_address_of(kd_loaded(row), origin->original)))
			address = start + offset - origin->copy;
	}
	irq_restore(flags);
	return address;
}

/* For an address in a copy, the start of its function, whose origin is always exact. */
ulong kd_start_if_copy(ulong address)
{
	ulong size, offset = 0;

	if (READ_ONCE(kd_has_copies) && kd_copy_origin(address) != address)
		kallsyms_lookup_size_offset(address, &size, &offset);
	return address - offset;
}

/* Is the address in an original function that has a copy, and not at that function's start? */
bool kd_is_in_old_code(const struct kd_copy_descriptor *copy, const struct kd_loaded *loaded,
		       ulong address)
{
	ulong size, offset;

	if (!(kd_in_span(&loaded->text, address) || kd_in_span(&loaded->init_text, address)) ||
	    !kallsyms_lookup_size_offset(address, &size, &offset) || !offset)
		return false;
	kd_for_each(origin, kd_origins(copy), kd_origins(copy) + copy->origins)
		if (kd_address_of(loaded, origin->original) - (address - offset) < size)
			return true;
	return false;
}

/* The module whose copy this is, or NULL. */
const struct kd_sgt_module *kd_copied_by(const union module *module)
{
	kd_for_each(row, kd_sgt.modules, kd_sgt.modules_end)
		if (kd_copy_of(row)->module == module)
			return row;
	return NULL;
}

bool kd_is_in_held_copy(ulong address)
{
	if (!kd_has_copies || !in_module_area(address))
		return false;
	kd_for_each(copy, kd_copies, kd_copies + KD_MODULES)
		if (copy->is_held && address - copy->descriptor->text < copy->descriptor->text_size)
			return true;
	return false;
}
