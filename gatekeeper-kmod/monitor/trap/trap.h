/* SPDX-License-Identifier: GPL-2.0 */
/* What the wrappers keep while a handler runs. */
#pragma once

#include "pks/cpu.h"

/*
 * To carry out one access, the task resumes with a key open, the trap flag set and interrupts
 * off. The state of that step is in the rights word, so it nests under an NMI like the rights do.
 */
#define KD_STEPPING (1UL << 63)
/* The step is one of a series; see runaway.c. */
#define KD_FOLLOWING (1UL << 47)

/* What is to become of code that has trapped. */
enum kd_outcome {
	KD_RESUME,
	/* It goes on with the core's rights. */
	KD_RAISE,
	/* Its instruction is carried out, with the key open. */
	KD_STEP,
	/* It goes on in single steps, with its own rights. */
	KD_FOLLOW,
};

struct kd_trap {
	/* What the interrupted code gets back. In a gate, the two can differ. */
	u64 word;
	u32 pkrs;
	/* The top of the debug stack, if it had to be moved. */
	ulong debug_stack;
	bool may_sleep;
	struct pt_regs *regs;
	ulong error;
};
_Static_assert(sizeof(struct kd_trap) == KD_TRAP_FRAME_SIZE, "entry.S disagrees");

/* entry.S lists the calls that are retargeted, with the handlers' first. */
struct kd_site {
	u8 *call;
	const u8 *original, *replacement;
};
extern const struct kd_site kd_sites[], kd_sites_end[];

bool kd_trap_judge(struct kd_trap *trap, int kind, u32 held);
