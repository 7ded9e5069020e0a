// SPDX-License-Identifier: GPL-2.0
/* The variables that say how far protection is on; state.h describes them. */
#include "state/in_force.h"
#include "state/state.h"

union mutex kd_lock __core_writes;
bool kd_keyed, kd_software, kd_locked, kd_gates_were_used, kd_enforcing;
const struct kd_rules *kd_rules;
