/* SPDX-License-Identifier: GPL-2.0 */
/*
 * An access is doubtful if a key forbids it, but a correct module may have been given the address.
 * Unless the policy refuses those, the monitor carries it out and reports it once for each site.
 */
#pragma once

#include "kernel.h"

struct kd_violation;

/* doubtful.c */
bool kd_refuses_doubtful(u32 rights);
bool kd_allow_doubtful(struct kd_violation *violation);
