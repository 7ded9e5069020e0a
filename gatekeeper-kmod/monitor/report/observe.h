/* SPDX-License-Identifier: GPL-2.0 */
/* Counts of what compartments do, in an audit or a profile. */
#pragma once

#include "state/in_force.h"
#include "unwind/call.h"

int kd_observe_init(void);
int kd_observe_open(void);
void kd_observe_exit(void);
void kd_observe_call(u32 exit);
void kd_observe_pointer_call(const struct kd_sgt_module *module, u32 into);
void kd_observe_raise(u32 exit);
void kd_observe_entry(const struct kd_hook *hook, const struct kd_call *call);
void kd_observation_name(struct kd_observation *observation, const struct kd_sgt_module *module,
			 const char *name);
bool kd_get_observation(struct kd_observation *observation);
u32 kd_observation_rows(void);
ulong *kd_evaluation_counters(void);
void kd_observe_loss(void);
