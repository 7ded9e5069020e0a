/* SPDX-License-Identifier: GPL-2.0 */
/* The frame that rules/wrapper.S builds at the start of a hooked function. */
#pragma once

#include "facts.h"

#define KD_CALL_ARGUMENTS (8 * KD_MAX_SLOTS)
#define KD_CALL_AX (KD_CALL_ARGUMENTS + 48)
#define KD_CALL_KEY (KD_CALL_AX + 24)
#define KD_CALL_IS_WIDE (KD_CALL_KEY + 40 + KD_MAX_COPY)
#define KD_CALL_DIRECT (KD_CALL_IS_WIDE + 8)
#define KD_CALL_NEXT (KD_CALL_DIRECT + 8)

/* What kd_call_begin() answers; rules/wrapper.S relies on this order. */
#define KD_CALL_PASS 0
#define KD_CALL_REFUSE 1
#define KD_CALL_WRAP 2
#define KD_CALL_ENTER 3

#ifndef __ASSEMBLER__
#include "abi.h"
#include "kernel.h"

struct kd_call {
	/* The function's stack arguments, if it is wrapped. */
	ulong slots[KD_MAX_SLOTS];
	ulong arguments[KD_REGISTER_ARGUMENTS];
	ulong ax, r10, r11;
	ulong key;
	/* The caller's rights, if the call enters a compartment. */
	ulong rights;
	/* The argument that points to `copy` now, and what it was. */
	ulong *replaced, original;
	/* This frame itself, while the function has yet to be let past its kprobe. */
	struct kd_call *at_probe;
	u8 copy[KD_MAX_COPY];
	/* The arguments may not fit in `slots`, so KD_VARIADIC_SLOTS go below the frame. */
	bool is_wide;
	/* A BPF trampoline that is to run first, or 0. */
	ulong direct;
	/* Where the function resumes: past its ftrace site, or in a livepatch. */
	ulong next;
	ulong return_address;
	ulong stack[];
};

_Static_assert(offsetof(struct kd_call, ax) == KD_CALL_AX, "rules/wrapper.S disagrees");
_Static_assert(offsetof(struct kd_call, key) == KD_CALL_KEY, "rules/wrapper.S disagrees");
_Static_assert(offsetof(struct kd_call, is_wide) == KD_CALL_IS_WIDE, "rules/wrapper.S disagrees");
_Static_assert(offsetof(struct kd_call, next) == KD_CALL_NEXT, "rules/wrapper.S disagrees");

#endif
