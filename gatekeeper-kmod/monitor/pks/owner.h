/* SPDX-License-Identifier: GPL-2.0 */
/* Who owns an address. */
#pragma once

#include "tables/sgt.h"

u32 kd_holder_at(ulong address);
const struct kd_sgt_compartment *kd_key_owner(u32 key);
const char *kd_key_name(u32 key);
bool kd_is_core_data(ulong address);
