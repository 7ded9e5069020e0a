/* SPDX-License-Identifier: GPL-2.0 */
/* The memory of strict compartments: their stacks, and which function has allocated what. */
#pragma once

#include "memory.h"
#include "pks/owner.h"
#include "pks/strict/level.h"
#include "state/state.h"

/* Does `key` belong to a strict compartment? It must belong to some compartment. */
static inline bool kd_is_strict_key(u32 key)
{
	return KD_STRICT && kd_is_strict(kd_compartment_of_owner(key)->rights);
}

static inline bool kd_audits_strict_key(u32 key)
{
	return KD_STRICT && !READ_ONCE(kd_enforcing) && kd_is_strict_key(key);
}

/* stack_area.c. */
bool kd_stack_area_reserve(void);
void kd_stack_area_free(void);
ulong kd_stack_bottom(u32 number);
u32 kd_stack_number(ulong address);
bool kd_stack_map(u32 number, u32 key, u32 gfp);
void kd_stack_unmap(u32 number, union page **pages);
ulong kd_stack_pages_free(union page *pages);

/* stacks.c */
bool kd_is_atomic(void);
void kd_stacks_deal(void);
bool kd_stacks_key(void);
bool kd_stacks_refill(void);
long kd_stacks_work(void);
void kd_stacks_exit(void);
ulong kd_stacks_spare(void);
ulong kd_stacks_shrink(ulong most);
u32 kd_stacks_count(const struct kd_sgt_compartment *compartment);
const struct kd_stack *kd_stack_of(u64 cur_domain);
bool kd_is_activation(const struct kd_activation *candidate);
bool kd_stacks_are_idle(void);
bool kd_is_on_stack(const struct kd_stack *stack, ulong address, ulong size);
bool kd_is_off_stack(u64 cur_domain, ulong address);

/* unkeyed.c */
int kd_unkeyed_init(void);
void kd_unkeyed_exit(void);
void kd_unkeyed_dissolve(void);

/* routines.c */
const struct kd_sgt_routine *kd_routine_at(ulong address, u32 rights);
const struct kd_sgt_routine *kd_routine_tagged(u32 key, u32 tag);
const struct kd_sgt_routine *kd_rest_of(const struct kd_sgt_module *row);
bool kd_routine_shares(const struct kd_sgt_routine *routine);

/* These are called whether or not the bundle has a strict compartment. */
#if KD_STRICT
const struct kd_stack *kd_stack_at(ulong address);
void kd_unkeyed_add(ulong start, ulong size, u32 key);
u32 kd_unkeyed_key(ulong address);
bool kd_unkeyed_forget(const union page *page, u32 order);
bool kd_unkeyed_work(void);
void kd_unkeyed_alias(ulong start, ulong size);
#else
static inline void kd_unkeyed_alias(ulong start __unused, ulong size __unused)
{
}

static inline const struct kd_stack *kd_stack_at(ulong address __unused)
{
	return NULL;
}

static inline void kd_unkeyed_add(ulong start __unused, ulong size __unused, u32 key __unused)
{
}

static inline u32 kd_unkeyed_key(ulong address __unused)
{
	return 0;
}

static inline bool kd_unkeyed_forget(const union page *page __unused, u32 order __unused)
{
	return false;
}

static inline bool kd_unkeyed_work(void)
{
	return false;
}
#endif
