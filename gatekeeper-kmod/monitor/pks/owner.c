// SPDX-License-Identifier: GPL-2.0
/* Who owns an address, by the key in the page-table entry that maps it. Any context. */
#include "pks/owner.h"
#include "pks/pages.h"
#include "pks/vkeys/vkeys.h"

u32 kd_owner_at(ulong address)
{
	ulong next;

	return kd_owner_of(kd_walk(address, &next));
}

const struct kd_sgt_compartment *kd_compartment_of_owner(u32 key)
{
	if (kd_is_vkey(key))
		return &kd_sgt.compartments[kofferdam_vkeys[key].compartment];
	kd_for_each(compartment, kd_sgt.compartments, kd_sgt.compartments_end - KD_VKEYS)
		if (kd_owns(compartment, key))
			return compartment;
	return NULL;
}

const char *kd_key_name(u32 key)
{
	if (kd_compartment_of_owner(key))
		return kd_compartment_of_owner(key)->name;
	if (key == KD_KEY_SEALED)
		return "sealed";
	return key == KD_KEY_CODE ? "code" : key == KD_KEY_MONITOR ? "monitor" : "core";
}

/* Is the address on a page of the image's data? The gaps belong to the page allocator. */
bool kd_is_core_data(ulong address)
{
	ulong in_image = image_address(kd_direct_address(address));

#define HOLDS(start, end) \
	(((ulong)(start) & PAGE_MASK) <= in_image && in_image < PAGE_ALIGN(end)) ||
	return KD_CORE_DATA(HOLDS) false;
}
