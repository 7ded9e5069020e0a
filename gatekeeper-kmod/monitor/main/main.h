/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The parts of the top layer. In every layer, a `refusal` argument is a buffer of KD_REFUSAL_SIZE
 * bytes that receives the reason for a failure.
 */
#pragma once

#include "tables/policy.h"

/* apply.c */
int kd_request(struct kd_request *request);
int kd_step_down(char *refusal);
int kd_lock_state(char *refusal);
void kd_status(struct kd_status *status);

/* control.c */
int kd_control_init(void);
void kd_control_exit(void);

/* modules.c */
int kd_modules_init(void);
void kd_modules_exit(void);
int kd_modules_attach(u32 milliseconds, char *refusal);
void kd_modules_key(void);

/* outside.c */
const char *kd_bypassed_hook(const union module *module, bool software);
bool kd_livepatches_refuse(bool software, char *refusal);
void kd_livepatches_review(void);
bool kd_is_too_sensitive(const union module *module, const struct kd_policy *policy, char *refusal);
bool kd_outside_refuses(const struct kd_policy *policy, char *refusal);

/* module_status.c */
bool kd_get_module(struct kd_module *module);

/* threads.c and shrinker.c. These need kd_lock. */
int kd_threads_start(void);
void kd_threads_stop(void);
int kd_shrinker_start(void);
void kd_shrinker_stop(void);
