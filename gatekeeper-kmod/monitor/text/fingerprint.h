/* SPDX-License-Identifier: GPL-2.0 */
/* Is a module in memory the one that was planned for? */
#pragma once

#include "tables/sgt.h"

bool kd_has_build_id(const union module *module, const struct kd_build_id *wanted);
bool kd_code_differs(const union module *module, const struct kd_sgt_form *form, bool with_init,
		     char *refusal);
