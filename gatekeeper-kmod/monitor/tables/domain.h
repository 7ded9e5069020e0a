/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A domain is whom code runs as: a compartment, or the core. It says nothing of keys or rights.
 * pks/domain.h converts between it and the per-CPU value that gates keep.
 */
#pragma once

#include "tables/sgt.h"

struct kd_domain {
	/* A compartment's index in the switch gate table. The core comes after the last. */
	u32 number;
};

#define KD_CORE_DOMAIN ((struct kd_domain){ KD_COMPARTMENTS })

/* Written with `+ 1`, since gcc warns of `>= 0` in a bundle that has no compartment. */
static inline bool kd_is_core(struct kd_domain domain)
{
	return domain.number + 1UL > KD_COMPARTMENTS;
}

/* Code in no isolated module, for which `module` is NULL, is the core's. */
static inline struct kd_domain kd_domain_of(const struct kd_sgt_module *module)
{
	return module ? (struct kd_domain){ module->compartment } : KD_CORE_DOMAIN;
}

static inline bool kd_is_in_domain(const struct kd_sgt_module *module, struct kd_domain domain)
{
	return module->compartment == domain.number;
}

static inline const char *kd_domain_name(struct kd_domain domain)
{
	return kd_compartment_name(domain.number);
}
