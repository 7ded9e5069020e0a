/* SPDX-License-Identifier: GPL-2.0 */
/* Convert between a domain and its rights, which are the lower half of kd_cpu.cur_domain. */
#pragma once

#include "tables/domain.h"
#include "pks/rights.h"

const char *kd_domains_check(void);
struct kd_domain kd_compartment_with(u32 rights);

/* Any context. KD_RIGHTS_MONITOR, KD_RIGHTS_READER and the like all count as the core. */
static inline struct kd_domain kd_domain_with(u32 rights)
{
	return kd_is_compartment(rights) ? kd_compartment_with(rights) : KD_CORE_DOMAIN;
}

/* The rights that a module runs with. Hot paths compare the current domain directly with these. */
static inline u32 kd_rights_of(const struct kd_sgt_module *module)
{
	return kd_compartment_of(module)->rights;
}
