// SPDX-License-Identifier: GPL-2.0
/* Relate the addresses in a copy to those in its original. */
#include "state/copies.h"

struct kd_copy kd_copies[KD_MODULES + 1];
bool kd_has_copies, kd_copies_all;

/* The place in the original for an address in a copy's text. */
static u32 place_of(const struct kd_copy_descriptor *copy, ulong address)
{
	const struct kd_copy_pair *origin = kd_origins(copy);
	u32 offset = address - copy->text;

	for (u32 count = copy->origins; count > 1; count -= count / 2)
		if (origin[count / 2].copy <= offset)
			origin += count / 2;
	return origin->original + offset - origin->copy;
}

/*
 * For an address in a copy, the one in the original. That is exact for a return address, which the
 * address of a store on the slow path is too.
 */
ulong kd_copy_origin(ulong address)
{
	ulong flags = irq_save();
	const struct kd_sgt_module *row = kd_module_at(address);
	const struct kd_copy_descriptor *copy = row ? kd_copy_in_use(row) : NULL;

	if (copy && address - copy->text < copy->text_size)
		address = kd_address_of(kd_loaded(row), place_of(copy, address)) ?: address;
	irq_restore(flags);
	return address;
}

/* Needs kd_lock, or interrupts off. */
static const struct kd_copy *held_copy_at(ulong address)
{
	if (READ_ONCE(kd_has_copies) && in_module_area(address))
		kd_for_each(copy, kd_copies, kd_copies + KD_MODULES)
			if (load_acquire(copy->is_held) &&
			    address - copy->descriptor->text < copy->descriptor->text_size)
				return copy;
	return NULL;
}

bool kd_is_in_held_copy(ulong address)
{
	return held_copy_at(address);
}

/*
 * For an address on a task's stack that is in a copy, the start of the original function. This
 * holds after a revert too: the original cannot go while a task is in its copy.
 */
ulong kd_original_function(ulong address)
{
	ulong flags = irq_save(), size, offset;
	const struct kd_copy *copy = held_copy_at(address);

	if (copy && kallsyms_lookup_size_offset(address, &size, &offset)) {
		u32 place = place_of(copy->descriptor, address - offset);

		if (!(place & KD_IN_INIT))
			address = copy->original + place;
	}
	irq_restore(flags);
	return address;
}

/* The last redirect that starts before an address in the module's code, or NULL. */
const struct kd_copy_pair *kd_redirect_before(const struct kd_copy_descriptor *copy,
					      const struct kd_loaded *loaded, ulong address)
{
	const struct kd_copy_pair *redirect = kd_redirects(copy);
	u32 place;

	if (kd_in_span(&loaded->text, address - 1))
		place = address - loaded->text.start;
	else if (kd_in_span(&loaded->init_text, address - 1))
		place = KD_IN_INIT | (address - loaded->init_text.start);
	else
		return NULL;
	for (u32 count = copy->redirects; count > 1; count -= count / 2)
		if (redirect[count / 2].original < place)
			redirect += count / 2;
	return copy->redirects && redirect->original < place ? redirect : NULL;
}

/* The last redirect that overlaps a range, or straddles an empty one's address; or 0. */
ulong kd_redirect_within(const struct kd_loaded *loaded, ulong start, ulong end)
{
	const struct kd_copy_descriptor *copy = loaded->copy_descriptor;
	const struct kd_copy_pair *redirect = copy ? kd_redirect_before(copy, loaded, end) : NULL;
	ulong site = redirect ? kd_address_of(loaded, redirect->original) : 0;

	return site && site < end && site + kd_redirect_size(redirect) > start ? site : 0;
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
