/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Who owns an address. An owner is a number: a KD_KEY_* below KD_KEY_FIRST_COMPARTMENT for the
 * general heap, code, the monitor, the core and so on; or one that the switch gate table gives to a
 * compartment. The owner stays the same while a page is opened, or has a shared hardware key.
 * kd_retag() changes it. Any context.
 */
#pragma once

#include "tables/domain.h"

u32 kd_owner_at(ulong address);
/* NULL if the owner is no compartment. */
const struct kd_sgt_compartment *kd_compartment_of_owner(u32 key);
const char *kd_key_name(u32 key);
bool kd_is_core_data(ulong address);

static inline bool kd_domain_owns(struct kd_domain domain, u32 owner)
{
	return kd_compartment_of_owner(owner) == &kd_sgt.compartments[domain.number];
}
