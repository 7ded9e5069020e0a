// SPDX-License-Identifier: GPL-2.0
/* A policy travels in a module, so that a signature can cover it. */
#include "tables/sgt.h"

/* policy_module.py fills this section. */
asm(".section .policy, \"a\"\n"
    ".balign 8\n"
    "table: .quad 0\n"
    ".section .modinfo, \"a\"\n"
    ".asciz \"description=Hands a policy to Kofferdam, and does not stay\"\n"
    ".asciz \"depends=kofferdam\"\n"
    ".text");

extern const struct kd_table_header table;
int kofferdam_offer_policy(const void *data, ulong size);

int init_module(void)
{
	return kofferdam_offer_policy(&table, table.size) ?: -KD_POLICY_TAKEN;
}

void cleanup_module(void)
{
}
