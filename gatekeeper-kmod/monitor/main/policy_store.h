/* SPDX-License-Identifier: GPL-2.0 */
/* The policies that the gatekeeper has been given. */
#pragma once

#include "tables/policy.h"

bool kd_policies_key(void);
void kd_policies_exit(void);
struct kd_policy *kd_policy_named(const char *identity);
bool kd_get_trusted(struct kd_name *trusted);
