/* SPDX-License-Identifier: GPL-2.0 */
/* Which rights each compartment has. */
#pragma once

#include "kernel.h"

const char *kd_domains_check(void);
u32 kd_rights_number(u32 rights);
