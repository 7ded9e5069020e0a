/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The rights and stacks of the strict level. KD_STRICT is the number of such compartments. Without
 * any, the tests here are constant, and the compiler drops the calls that depend on them.
 */
#pragma once

#include "facts.h"

/* Set only in a strict compartment's rights: the general heap cannot be written. */
#define KD_IS_STRICT 2
/* In strict code, these bits of the current domain give its stack, in words from kd_stacks. */
#define KD_DOMAIN_STACK_SHIFT 48
#define KD_DOMAIN_STACK_MASK 0x7fff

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
/* Room above a stack's top: a gate may copy this many arguments that its caller never pushed. */
#define KD_HEADROOM (2 * 8 * KD_MAX_SLOTS)

#ifndef __ASSEMBLER__
#include "tables/domain.h"
#include "pks/rights.h"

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
	u64 cur_domain;
	/* The offset from %gs of each CPU's spare stack for this compartment. */
	ulong spare;
	/* %rax, %rcx and %rdx, while a callee's result is on its way back. */
	ulong kept[3];
	/* The strict_index of the stack's compartment. */
	u16 index;
	/* See heap/strict/stacks.c. */
	u16 state;
	bool is_ruined;
};

_Static_assert(offsetof(struct kd_stack, kept) == KD_STACK_KEPT, "strict/crossing.S disagrees");
_Static_assert(offsetof(struct kd_activation, frame) == KD_ACTIVATION_FRAME, "so it does here");

/* kd_stacks[0] is unused, so that 0 in the current domain means no stack. */
#define KD_STACKS 4096
extern struct kd_stack kd_stacks[KD_STACKS];

struct kd_violation;

/* KD_RIGHTS_CORE while entries and returning calls take strict rights, and KD_DISARMED if not. */
extern u32 kofferdam_strict;

static inline bool kd_strict_is_on(void)
{
	return KD_STRICT && READ_ONCE(kofferdam_strict) == KD_RIGHTS_CORE;
}

/* The bundle has a strict compartment, and the level is off. */
static inline bool kd_strict_is_missing(void)
{
	return KD_STRICT && !kd_strict_is_on();
}

static inline bool kd_is_strict(u32 rights)
{
	return KD_STRICT && rights & KD_IS_STRICT;
}

/*
 * Tracers, probes and livepatches run with the rights of the code that they hook, and only a stack
 * trace tells them apart from that code. A strict compartment can forge a trace, so its traces are
 * trusted only while this flag is set.
 */
extern bool kd_strict_traced;

static inline bool kd_has_trusted_trace(u32 rights)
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

static inline bool kd_is_strict_domain(struct kd_domain domain)
{
	return KD_STRICT && !kd_is_core(domain) &&
	       kd_is_strict(kd_sgt.compartments[domain.number].rights);
}

/* Like kd_has_trusted_trace(), for a domain. */
static inline bool kd_trusts_trace_of(struct kd_domain domain)
{
	return !kd_is_strict_domain(domain) || READ_ONCE(kd_strict_traced);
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

/* abuse.S */
void kd_report_confined(const struct kd_violation *violation);

#if KD_STRICT
const char *kd_strict_unfit(ulong cr4);
#else
static inline const char *kd_strict_unfit(ulong cr4 __unused)
{
	return NULL;
}
#endif
#endif
