/* SPDX-License-Identifier: GPL-2.0 */
#pragma once

#include "kernel.h"

/*
 * Copy `count` stack slots, which lie above a return address, or as many of them as their stack
 * has. The rest of `to` is left as it is. Runs in any context and with any rights.
 */
void kd_copy_slots(ulong *to, const ulong *from, ulong count);
