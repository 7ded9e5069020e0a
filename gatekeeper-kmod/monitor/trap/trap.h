/* SPDX-License-Identifier: GPL-2.0 */
/* The state that the interrupt wrappers keep while a handler runs, and the outcomes of a trap. */
#pragma once

#include "pks/cpu.h"
#include "text/patches.h"
#include "rewrite/port_input.h"

/*
 * To single-step one access, the task resumes with a key open, the trap flag set and interrupts
 * off. The step's state is kept in the current domain, so it nests under an NMI as the rights do.
 */
#define KD_STEPPING (1UL << 63)
/* The step is one of a series; see runaway.c. */
#define KD_FOLLOWING (1UL << 47)

/* What is to become of code that has trapped. */
enum kd_outcome {
	KD_RESUME,
	/* Resume with the core's rights. */
	KD_RAISE,
	/* Single-step the instruction with the key open. */
	KD_STEP,
	/* Keep single-stepping, with the code's own rights; see runaway.c. */
	KD_FOLLOW,
};

struct kd_trap {
	/* The current domain and the PKRS to restore. Inside a gate, the two can differ. */
	u64 cur_domain;
	u32 pkrs;
	/* The top of the debug stack, if it had to be moved. */
	ulong debug_stack;
	bool may_sleep;
	struct pt_regs *regs;
	ulong error;
};
_Static_assert(sizeof(struct kd_trap) == KD_TRAP_FRAME_SIZE, "entry.S disagrees");

/* entry.S lists the calls that are retargeted, with the handlers' first. */
extern const struct kd_site kd_sites[], kd_sites_end[];

bool kd_trap_judge(struct kd_trap *trap, int kind, u32 held);

/* fault.c */
bool kd_is_plain_raise(const struct pt_regs *regs, u32 key, u64 cur_domain);
enum kd_outcome kd_judge_fault(struct pt_regs *regs, ulong error, ulong address, u32 key,
			       u64 cur_domain);

/* port_input.c */
struct kd_port_input kd_trapped_port_input(const struct pt_regs *regs);
bool kd_port_input_drop(struct pt_regs *regs);
enum kd_outcome kd_port_input(struct pt_regs *regs, struct kd_port_input input, u64 cur_domain);

/* drop.c */
struct kd_peek {
	/* Where the instruction stores, or 0; and where a string instruction would get to. */
	ulong store, store_end;
	/* The instruction neither reads nor changes the interrupt flag, the trap flag or PKRS. */
	bool can_be_stepped;
};
struct kd_peek kd_access_peek(struct pt_regs *regs);
bool kd_access_drop(struct pt_regs *regs, enum kd_access access);
