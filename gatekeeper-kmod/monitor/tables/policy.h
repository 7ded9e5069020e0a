/* SPDX-License-Identifier: GPL-2.0 */
/* A compiled policy. rewriter/layouts/policy.py defines its rows. */
#pragma once

#include "tables/sgt.h"

#define KD_COUNT(policy, array) ((ulong)((policy)->array##_end - (policy)->array))

struct kd_policy_header {
	struct kd_table_header table;
	struct kd_policy_preamble preamble;
	u32 counts[KD_POLICY_ARRAY_COUNT];
};

struct kd_bitmap {
	u64 words[(KD_FUNCTIONS + 63) / 64];
};

struct kd_policy {
	const struct kd_policy_header *header;
	KD_POLICY_ARRAYS(KD_ARRAY_ENDS)
	ulong hits[KD_MAX_TESTS];
};

/* policy.c */
const struct kd_denial *kd_policy_denial(const struct kd_policy *policy, u32 exit);
bool kd_policy_fails(const struct kd_policy *policy, const struct kd_sgt_entry *entry);
bool kd_policy_lists(const struct kd_policy *policy, struct kd_rows list, u32 number);
bool kd_policy_lets_call(const struct kd_policy *policy, u32 compartment, ulong target);
bool kd_policy_shares(const struct kd_policy *policy, u32 routine);
bool kd_policy_spares(const struct kd_policy *policy, u32 exit);
bool kd_policy_trusts(const struct kd_policy *policy, const char *module);
bool kd_policy_mentions(const struct kd_policy *policy, const char *module);
