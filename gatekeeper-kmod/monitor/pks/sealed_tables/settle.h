/* SPDX-License-Identifier: GPL-2.0 */
/* What sealed page tables need after each change of keys. */
#pragma once

#include "kernel.h"

#if KD_SEALS_TABLES
void kd_pgtables_settle(ulong start, ulong count);
#else
static inline void kd_pgtables_settle(ulong start __unused, ulong count __unused)
{
}
#endif
