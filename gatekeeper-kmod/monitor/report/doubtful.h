/* SPDX-License-Identifier: GPL-2.0 */
/*
 * An access is doubtful if a key forbids it, but a correct module may have been given the address.
 * Unless the policy refuses those, the monitor lets it through and reports it once for each site.
 * Memory to which no other module can have a pointer is closed, and a write to it is a violation.
 */
#pragma once

#include "tables/domain.h"

struct kd_violation;

/* doubtful.c */
int kd_doubtful_init(void);
void kd_doubtful_exit(void);
void kd_doubtful_reset(void);
void kd_doubtful_forget(const union module *module);
void kd_doubtful_status(struct kd_status *status);
bool kd_refuses_doubtful(struct kd_domain domain);
void kd_note_doubtful(struct kd_violation *violation);
bool kd_allow_doubtful(struct kd_violation *violation);
