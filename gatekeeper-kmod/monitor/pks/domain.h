/* SPDX-License-Identifier: GPL-2.0 */
/* Between a domain and its rights, which are the lower half of the per-CPU word. */
#pragma once

#include "tables/domain.h"
#include "pks/rights.h"

const char *kd_domains_check(void);
struct kd_domain kd_compartment_with(u32 rights);

/* Any context. The monitor's rights, a reader's and so on are all the core's. */
static inline struct kd_domain kd_domain_with(u32 rights)
{
	return kd_is_compartment(rights) ? kd_compartment_with(rights) : KD_CORE_DOMAIN;
}

/* The rights that a module runs with. Hot paths compare the word with these, and convert nothing.
 */
static inline u32 kd_rights_of(const struct kd_sgt_module *module)
{
	return kd_compartment_of(module)->rights;
}
