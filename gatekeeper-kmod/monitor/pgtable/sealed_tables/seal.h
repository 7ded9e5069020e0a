/* SPDX-License-Identifier: GPL-2.0 */
/* Page tables that the core cannot write, for a bundle that seals them. */
#pragma once

#include "kernel.h"

struct kd_violation;

int kd_pgtables_await_allocations(void);
int kd_pgtables_seal(void);
void kd_pgtables_unseal(void);

#if KD_SEALS_TABLES
bool kd_pgtable_write(struct kd_violation *violation, bool *is_done);
#else
static inline bool kd_pgtable_write(struct kd_violation *violation __unused, bool *is_done __unused)
{
	return true;
}
#endif
