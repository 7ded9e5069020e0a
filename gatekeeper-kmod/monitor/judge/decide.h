/* SPDX-License-Identifier: GPL-2.0 */
/*
 * May a domain make an access to memory that is not its own? The decision is made from plain facts.
 * It calls nothing and keeps no state, so it runs in any context, and on the host for tests.
 */
#pragma once

/* Sealed data is judged in seals.c, and a strict compartment's private memory in strict/. */
enum kd_target {
	KD_TARGET_CODE,
	KD_TARGET_PAGE_TABLE,
	/* The core's data, or another compartment's. */
	KD_TARGET_DATA,
	/* What not even the core may write, such as the monitor's data. */
	KD_TARGET_FORBIDDEN,
};

/* Each is true or false. The first few are cheap, and must be known from the start. */
enum kd_fact {
	KD_FACT_IS_WRITE,
	KD_FACT_IN_COMPARTMENT,
	KD_FACT_IS_STRICT,
	/* The domain cannot have forged the stack trace, or is assumed not to have. */
	KD_FACT_TRACE_IS_TRUSTED,

	/* The policy refuses the domain's doubtful accesses. */
	KD_FACT_REFUSES_DOUBTFUL,
	/* The compartment has left its code by a borrow gate. */
	KD_FACT_BORROWED,
	/* The compartment left by a call that the kernel patched in. LEAF: the callee faulted. */
	KD_FACT_DIVERTED,
	KD_FACT_DIVERTED_LEAF,
	/* The kernel writes for its own reasons, though in the compartment's domain. */
	KD_FACT_KERNELS_OWN_WRITE,

	/* For code: the access is by a listed kernel function, or by a trusted module. */
	KD_FACT_BY_READER,
	KD_FACT_BY_TRUSTED_MODULE,
	/* A module reads its own code. */
	KD_FACT_OWN_CODE,
	/* The kernel reads off the end of a string, into the next page. */
	KD_FACT_OVERRUN,

	/* For a page table: a driver sets one entry that protects no other domain's memory. */
	KD_FACT_SETS_OWN_ENTRY,

	/* For data: its strict owner shares it with the compartment, whose own code writes. */
	KD_FACT_SHARED_BY_OWNER,
	/* The switch gate table or the policy grants the write. */
	KD_FACT_GRANTED,
	/* A byte of the target is closed: proved never to be handed to another module. */
	KD_FACT_CLOSED,
	/* The code that writes may not belong to the current domain. */
	KD_FACT_MAY_BE_OTHERS,
	/* The owner has passed the object to a callee, or it is the VFS's part of an inode. */
	KD_FACT_HANDED_OVER,
};

struct kd_facts {
	enum kd_target target;
	/* A bit for each fact: whether it is known, and whether it is true. */
	unsigned int known, holding;
};

enum kd_verdict {
	KD_REFUSE,
	KD_ALLOW,
	/* The access goes ahead, and is reported. */
	KD_ALLOW_DOUBTFUL,
	/* The code is the core's, working for the compartment: raise it to the core's rights. */
	KD_ALLOW_AS_CORE,
	/* Find out the missing fact and ask again. Facts are lazy, as most cost a stack walk. */
	KD_UNDECIDED,
};

static inline void kd_learn(struct kd_facts *facts, enum kd_fact fact, _Bool holds)
{
	facts->known |= 1u << fact;
	facts->holding |= (unsigned int)holds << fact;
}

/* With KD_UNDECIDED, `missing` receives the fact that is needed next. */
enum kd_verdict kd_decide(struct kd_facts facts, enum kd_fact *missing);
