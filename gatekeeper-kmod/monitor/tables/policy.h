/* SPDX-License-Identifier: GPL-2.0 */
/* A compiled policy. rewriter/tables/policy_module.py writes these layouts. */
#pragma once

#include "tables/views.h"

#define KD_COUNT(policy, array) ((ulong)((policy)->array##_end - (policy)->array))

struct kd_policy_header {
	struct kd_table_header table;
	char gatekeeper[KD_IDENTITY_SIZE], identity[KD_IDENTITY_SIZE];
	u32 refuses_sensitive, outside_refuses_doubtful;
	u32 counts[20];
};

enum kd_test_kind {
	KD_TEST_BLOCK,
	KD_TEST_ARGUMENT,
	KD_TEST_RESULT,
};

/* See Test and Reading in rules.py. */
struct kd_test {
	u64 forbidden, otherwise;
	u32 line;
	struct kd_rows ranges;
	s32 offsets[KD_MAX_OFFSETS];
	u8 kind, position, depth, size, is_signed, big_endian, shift, bits;
	char subject[KD_NAME_SIZE];
};

struct kd_range {
	u64 low, high;
};

struct kd_function {
	char module[KD_NAME_SIZE];
	struct kd_build_id build_id;
	char name[KD_TEXT_SIZE];
	u32 offset;
	struct kd_rows tests;
	u8 probed, slots, copy_position, copy_size;
};

/*
 * One for each compartment, with rows of `listed`. If it is restricted, it may call these
 * compartments and these functions through a pointer; and `writers` may write it.
 */
struct kd_compartment_policy {
	u32 response, is_restricted;
	struct kd_rows reach, callable, writers;
	u16 private_heap, refuses_doubtful;
};

struct kd_denial {
	u32 exit;
	s32 result;
};

struct kd_named {
	char name[KD_NAME_SIZE];
};

#define KD_ANY_CACHE 0xffff

/* See Permit in rules.py. */
struct kd_permit {
	struct kd_rows routines;
	u16 memory, cache;
	u32 type_size, offset, size;
};

/* Both count from _stext. */
struct kd_seal {
	u32 offset, size;
	struct kd_rows writers;
	char name[KD_NAME_SIZE];
};

struct kd_writer {
	u32 offset, size;
};

/* A piece of the bundle's rules.json, which the monitor only keeps for kofferdam-ctl. */
struct kd_summary_row {
	char text[64];
};

/* The arrays of numbers are sorted, and so are `denials`; `listed` within each list. */
struct kd_policy {
	const struct kd_policy_header *header;
	const struct kd_program *programs, *programs_end;
	const struct kd_bitmap *bitmaps, *bitmaps_end;
	const struct kd_node *nodes, *nodes_end;
	const struct kd_system_call *system_calls, *system_calls_end;
	const struct kd_named *modules, *modules_end;
	const struct kd_test *tests, *tests_end;
	const struct kd_range *ranges, *ranges_end;
	const struct kd_function *functions, *functions_end;
	const struct kd_compartment_policy *compartments, *compartments_end;
	const struct kd_denial *denials, *denials_end;
	const u32 *failing, *failing_end;
	const u32 *listed, *listed_end;
	const struct kd_named *trusted, *trusted_end;
	const struct kd_permit *permits, *permits_end;
	const struct kd_named *caches, *caches_end;
	const u32 *shared, *shared_end;
	const u32 *unvetted, *unvetted_end;
	const struct kd_seal *seals, *seals_end;
	const struct kd_writer *writers, *writers_end;
	const struct kd_summary_row *summary, *summary_end;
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
