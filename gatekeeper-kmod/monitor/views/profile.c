// SPDX-License-Identifier: GPL-2.0
/*
 * The profile that an audit records of confined programs. It is in the general heap, so that
 * writing it needs no change of rights; the monitor decides nothing by it.
 */
#include "memory.h"
#include "pks/rights.h"
#include "state/in_force.h"
#include "views/views.h"

#define REACH_BITS 19
#define REACHES (1 << REACH_BITS)
#define LONGEST_SEARCH 64
#define MODULES 1024
#define FUNCTION_BITS 23

static struct profile {
	/* A hash set. From the top bit down: a program's tag, a system call, a function. */
	u64 reaches[REACHES];
	struct {
		/* The tag is set first, and `is_whole` last. */
		u32 tag, is_whole;
		char name[KD_NAME_SIZE];
	} modules[MODULES];
	/* How often each function was called, by all tasks. */
	ulong calls[KD_FUNCTIONS];
	bool is_full;
} *profile;

_Static_assert(KD_FUNCTIONS <= 1 << FUNCTION_BITS && KD_SYSTEM_CALLS == 1 << (32 - FUNCTION_BITS),
	       "a reach does not fit");

/* Needs kd_lock. */
int kd_profile_init(void)
{
	if (!profile)
		kd_set(profile, vzalloc(sizeof(*profile)));
	return profile ? 0 : -ENOMEM;
}

void kd_profile_exit(void)
{
	vfree(profile);
}

/* The three recorders run in any context. An audit of a policy with no programs has no profile. */
void kd_profile_count(u32 function)
{
	if (profile)
		atomic_add(profile->calls[function], 1);
}

void kd_profile_reach(const struct kd_program *program, u32 call, u32 function)
{
	u64 reach = (u64)program->tag << 32 | call << FUNCTION_BITS | function;

	for (ulong i = 0, first = hash_address(reach, REACH_BITS); i < LONGEST_SEARCH; i++) {
		u64 *row = &profile->reaches[(first + i) % REACHES], found = READ_ONCE(*row);

		if ((!found && __atomic_compare_exchange_n(row, &found, reach, false,
							   __ATOMIC_RELAXED, __ATOMIC_RELAXED)) ||
		    found == reach)
			return;
	}
	WRITE_ONCE(profile->is_full, true);
}

void kd_profile_module(const struct kd_program *program, const char *name)
{
	kd_for_each(row, profile->modules, profile->modules + MODULES) {
		u32 tag = READ_ONCE(row->tag);

		if (!tag && __atomic_compare_exchange_n(&row->tag, &tag, program->tag, false,
							__ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
			memcpy(row->name, name, strnlen(name, KD_NAME_SIZE - 1));
			store_release(row->is_whole, true);
			return;
		}
		if (tag == program->tag && !strncmp(row->name, name, KD_NAME_SIZE))
			return;
	}
	WRITE_ONCE(profile->is_full, true);
}

static bool name_program(struct kd_view_record *record, const struct kd_policy *policy, u32 tag)
{
	const struct kd_program *program = kd_program_tagged(policy, tag);

	if (program)
		memcpy(record->program, program->name, KD_NAME_SIZE);
	return program;
}

static bool name_function(struct kd_view_record *record, const struct kd_policy *policy,
			  u32 function)
{
	if (function < KD_FUNCTIONS)
		snprintf(record->name, KD_TEXT_SIZE, "%ps", _stext + policy->nodes[function].site);
	return function < KD_FUNCTIONS;
}

static bool describe(struct kd_view_record *record, const struct kd_policy *policy, u32 index)
{
	if (index < REACHES) {
		u64 reach = READ_ONCE(profile->reaches[index]);

		if (!reach || !name_program(record, policy, reach >> 32))
			return false;
		record->kind = KD_VIEW_RECORD_REACH;
		memcpy(record->call, policy->system_calls[(u32)reach >> FUNCTION_BITS].name,
		       KD_CALL_NAME_SIZE);
		return name_function(record, policy, reach % (1 << FUNCTION_BITS));
	}
	if ((index -= REACHES) < MODULES) {
		if (!load_acquire(profile->modules[index].is_whole))
			return false;
		record->kind = KD_VIEW_RECORD_MODULE;
		memcpy(record->name, profile->modules[index].name, KD_NAME_SIZE);
		return name_program(record, policy, profile->modules[index].tag);
	}
	if ((index -= MODULES) == KD_FUNCTIONS) {
		record->kind = KD_VIEW_RECORD_FULL;
		return READ_ONCE(profile->is_full);
	}
	record->kind = KD_VIEW_RECORD_CALLS;
	record->count = READ_ONCE(profile->calls[index]);
	return record->count && name_function(record, policy, index);
}

/* Needs kd_lock. */
bool kd_get_view_record(struct kd_view_record *record)
{
	if (!profile || !kd_rules || !KD_COUNT(kd_rules->policy, programs))
		return false;
	for (; record->index <= REACHES + MODULES + KD_FUNCTIONS; record->index++)
		if (describe(record, kd_rules->policy, record->index))
			return true;
	return false;
}
