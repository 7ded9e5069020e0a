/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The strict level. Its files are built only for a bundle that has such a compartment, so others
 * test KD_STRICT, the number of those, before they call.
 */
#pragma once

#include "facts.h"

/* Set only in a strict compartment's rights: the general heap cannot be written. */
#define KD_IS_STRICT 2
/* While one runs, these bits of the rights word say on which stack, in words from kd_stacks. */
#define KD_WORD_STACK_SHIFT 48
#define KD_WORD_STACK_MASK 0x7fff

#define KD_STACK_ACTIVATION 0
#define KD_STACK_TOP 8
#define KD_STACK_WORD 16
#define KD_STACK_SPARE 24
#define KD_STACK_KEPT 32
#define KD_ACTIVATION_CALLER 12
/* From an activation to the frame of its entry gate. */
#define KD_ACTIVATION_FRAME 64
/* From an exit gate's frame to the stack pointer, when it writes PKRS. */
#define KD_DEPART_DEPTH 40
/* What the CPU and the entry code push for a trap. */
#define KD_TRAP_ROOM 192
/* Above a stack's top, since a gate may copy this many arguments that its caller never pushed. */
#define KD_HEADROOM (2 * 8 * KD_MAX_SLOTS)

#ifndef __ASSEMBLER__
#include "memory.h"
#include "tables/policy.h"

/* What an entry leaves on the stack that it was called on, out of the compartment's reach. */
struct kd_activation {
	struct kd_stack *stack;
	/* The caller's rights are 0 if the core has entered by the fast path. */
	u32 flags, caller;
	ulong kept[5], gate;
	ulong frame, return_address;
};

struct kd_stack {
	struct kd_activation *activation;
	ulong top;
	u64 word;
	/* Where each CPU keeps a stack of this compartment at hand, from %gs. */
	ulong spare;
	/* %rax, %rcx and %rdx, while a callee's result is on its way back. */
	ulong kept[3];
	/* Its compartment's among the strict ones. */
	u16 index;
	/* See heap/strict/stacks.c. */
	u16 state;
	bool is_ruined;
};

_Static_assert(offsetof(struct kd_stack, kept) == KD_STACK_KEPT, "crossing.S disagrees");
_Static_assert(offsetof(struct kd_activation, frame) == KD_ACTIVATION_FRAME, "so it does here");

struct kd_violation;

/* KD_RIGHTS_CORE while entries and returning calls take strict rights, and KD_DISARMED if not. */
extern u32 kofferdam_strict;

static inline bool kd_strict_is_on(void)
{
	return KD_STRICT && READ_ONCE(kofferdam_strict) == KD_RIGHTS_CORE;
}

static inline bool kd_is_strict(u32 rights)
{
	return KD_STRICT && rights & KD_IS_STRICT;
}

/*
 * Tracers, probes and livepatches run with the rights of the code that they are on, and only a
 * stack trace tells them from it. A strict compartment can forge one, so it counts only while this
 * is set.
 */
extern bool kd_strict_traced;

static inline bool kd_is_believed(u32 rights)
{
	return !kd_is_strict(rights) || READ_ONCE(kd_strict_traced);
}

static inline struct pt_regs kd_callers_regs(const struct kd_activation *activation)
{
	const ulong *kept = activation->kept;

	return (struct pt_regs){ .r15 = kept[0],
				 .r14 = kept[1],
				 .r13 = kept[2],
				 .r12 = kept[3],
				 .bx = kept[4],
				 .bp = activation->frame,
				 .ip = activation->return_address,
				 .sp = (ulong)(activation + 1) };
}

static inline bool kd_has_strict_level(const struct kd_sgt_module *row)
{
	return kd_is_strict(kd_compartment_of(row)->rights);
}

static inline bool kd_is_private_key(u32 key)
{
	return KD_STRICT && (KD_RIGHTS_CORE ^ KD_RIGHTS_OPEN) & 3 * KD_ACCESS_DISABLE(key);
}

/* The key itself, or for a private one the key that its compartment shares with the core. */
static inline u32 kd_open_key(u32 key)
{
	return key + kd_is_private_key(key);
}

/* state.c */
bool kd_strict_refuses(char *refusal);
int kd_strict_start(void);
void kd_strict_stop(void);
void kd_strict_follow(const struct kd_sgt_module *row);
void kd_strict_forget(ulong area);
u32 kd_strict_data_key(const struct kd_sgt_module *row, ulong page);

/* heap/strict/stack_area.c. The first place is not used, so that no rights word names it. */
#define KD_STACKS 4096
bool kd_stack_area_reserve(void);
void kd_stack_area_free(void);
ulong kd_stack_bottom(u32 number);
u32 kd_stack_number(ulong address);
bool kd_stack_map(u32 number, u32 key, u32 gfp);
void kd_stack_unmap(u32 number, union page **pages);
ulong kd_stack_pages_free(union page *pages);

/* heap/strict/stacks.c */
bool kd_is_atomic(void);
void kd_stacks_deal(void);
bool kd_stacks_key(void);
bool kd_stacks_refill(void);
void kd_stacks_exit(void);
ulong kd_stacks_spare(void);
ulong kd_stacks_shrink(ulong most);
u32 kd_stacks_count(const struct kd_sgt_compartment *compartment);
const struct kd_stack *kd_stack_at(ulong address);
const struct kd_stack *kd_stack_of(u64 word);
bool kd_is_activation(const struct kd_activation *candidate);
bool kd_stacks_are_idle(void);
bool kd_is_on_stack(const struct kd_stack *stack, ulong address, ulong size);
bool kd_is_off_stack(u64 word, ulong address);

/* heap/strict/unkeyed.c */
int kd_unkeyed_init(void);
void kd_unkeyed_exit(void);
void kd_unkeyed_dissolve(void);
void kd_unkeyed_add(ulong start, ulong size, u32 key);
u32 kd_unkeyed_key(ulong address);
bool kd_unkeyed_forget(const union page *page, u32 order);
bool kd_unkeyed_tend(void);

/* judge/strict/addresses.c */
#define KD_MEMORY_NONE (KD_MEMORY_PACKET + 1)
struct kd_place {
	u32 memory;
	/* For an object: its cache, which the kernel's first instances and struct pages lack. */
	const union kmem_cache *cache;
	const char *name;
	ulong size;
	/* In the object, or as a variable's is counted; and how many bytes follow in the same. */
	ulong offset, room;
};
void kd_place_of(struct kd_place *place, ulong address, const struct kd_activation *activation);
bool kd_place_in_packet(struct kd_place *place, ulong address, const struct pt_regs *regs,
			ulong top);
bool kd_is_way_back(ulong address, const struct kd_activation *activation);
bool kd_is_per_cpu(ulong address, ulong start, ulong size);

/* heap/strict/routines.c */
const struct kd_sgt_routine *kd_routine_at(ulong address, u32 rights);
const struct kd_sgt_routine *kd_routine_tagged(u32 key, u32 tag);
const struct kd_sgt_routine *kd_rest_of(const struct kd_sgt_module *row);
bool kd_routine_shares(const struct kd_sgt_routine *routine);

/* judge/strict/audit_records.c */
int kd_sightings_init(void);
void kd_sightings_exit(void);
bool kd_sight(enum kd_seen kind, u32 subject, const struct kd_place *place, ulong size);
bool kd_get_sighting(struct kd_observation *observation, u32 first);

/* judge/strict/faults.c */
bool kd_strict_grants(const struct kd_sgt_routine *routine, u64 word, const struct pt_regs *regs,
		      ulong address, ulong size);
bool kd_strict_lets(struct kd_violation *violation, u64 word, bool *is_done);
bool kd_strict_admits(struct kd_violation *violation);
bool kd_strict_vets(const struct kd_rules *rules, const struct kd_sgt_exit *exit,
		    const ulong *arguments, const struct kd_activation *activation);

/* tracers.c */
void kd_tracers_notice_ftrace(void);
void kd_tracers_notice_probe(void);
void kd_tracers_notice_module(const union module *module);
void kd_tracers_review(void);

/* trap/strict/traps.c and trap/strict/wrapper.S */
void kd_strict_report(struct pt_regs *regs, u32 rights);
void kd_report_confined(const struct kd_violation *violation);

/* stand_ins.S */
extern char kd_store_return[];

/* trap/strict/abandon.c */
bool kd_strict_trap(struct pt_regs *regs, u64 word, int kind);
#endif
