/* SPDX-License-Identifier: GPL-2.0 */
/* The guards of privileged instructions; loads.S has the instructions. */
#pragma once

#include "kernel.h"

/* The IDT that is loaded while all CPUs are stopped for a patch. */
extern char kd_parked_idt[PAGE_SIZE];

void kd_guards_list_gdts(void);
void kd_guards_init(void);
bool kd_guard_trap(struct pt_regs *regs, u32 rights);
void kofferdam_load_idt(const struct descriptor_table *table);
