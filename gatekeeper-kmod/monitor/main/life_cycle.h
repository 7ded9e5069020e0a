/* SPDX-License-Identifier: GPL-2.0 */
/* The steps of the monitor's life. Each is a list of calls, which life_cycle.c fills in. */
#pragma once

#include "kernel/wakers.h"
#include "tables/policy.h"

#define KD_MOST_CALLS 16

/*
 * `spare` says about how many pages a pool could give back. `shrink` gives back about as many as it
 * is asked for, and returns how many. Both run inside any allocation that may sleep, with that
 * caller's rights and locks: they must not allocate, wait for the refill thread, or call
 * kd_retag(). Use kd_release_keyed() to take keys off.
 */
struct kd_shrinkable {
	ulong (*spare)(void);
	ulong (*shrink)(ulong pages);
};

/* A list whose calls return an error ends at the first that fails. An entry may be NULL. */
struct kd_life_cycle {
	/* The gatekeeper is loaded. `free` undoes `allocate`, even if that has failed halfway. */
	void (*init[KD_MOST_CALLS])(void);
	int (*allocate[KD_MOST_CALLS])(void);
	/* The gatekeeper is unloaded. */
	void (*exit[KD_MOST_CALLS])(void);
	void (*free[KD_MOST_CALLS])(void);

	/* Keys are to go on. Does anything stand in the way? */
	bool (*refuse_keys[KD_MOST_CALLS])(char *refusal);
	/* The kernel has been patched, and gates are about to lower rights. */
	void (*arm[KD_MOST_CALLS])(void);
	/* Pages get their keys. `stop` and `dissolve` undo this, even if it has failed halfway. */
	int (*start[KD_MOST_CALLS])(void);
	/* Before and after the keys come off the kernel's and the monitor's pages. */
	void (*stop[KD_MOST_CALLS])(void);
	void (*dissolve[KD_MOST_CALLS])(void);

	/* An audit or a profile is to begin. */
	int (*start_counting[KD_MOST_CALLS])(void);
	/* A policy is about to be put in force. */
	int (*prepare_rules[KD_MOST_CALLS])(const struct kd_policy *policy, bool audit,
					    char *refusal);
	/* The policy is in force, with keys. */
	void (*review[KD_MOST_CALLS])(void);
	/* A change of the rules has been made, or has been taken back. */
	void (*settle[KD_MOST_CALLS])(void);
	/* A request for a mode has ended, and kd_lock is free. */
	void (*after_request[KD_MOST_CALLS])(void);

	/*
	 * The first is for any module that is being loaded; the second for an admitted rewritten
	 * one.
	 */
	void (*module_coming[KD_MOST_CALLS])(const union module *module);
	void (*module_admitted[KD_MOST_CALLS])(const struct kd_sgt_module *row);

	/* Each thread's jobs. A job returns the jiffies until its next call, or 0. */
	long (*work[KD_THREADS][KD_MOST_CALLS])(void);
	struct kd_shrinkable pools[KD_MOST_CALLS];

	/* For status: always; with keys; with rules; and of the patches that outlast the keys. */
	void (*status[KD_MOST_CALLS])(struct kd_status *status);
	void (*key_status[KD_MOST_CALLS])(struct kd_status *status);
	void (*rule_status[KD_MOST_CALLS])(struct kd_status *status);
	void (*patch_status[KD_MOST_CALLS])(struct kd_status *status);
	/* With no rules in force: how many ftrace sites may still lead to the gatekeeper. */
	u32 (*stuck_hooks[KD_MOST_CALLS])(void);
};

/* The table is constant, so that nothing can redirect a call. */
extern const struct kd_life_cycle kd_life_cycle;

#define kd_for_each_call(call, step)                                              \
	kd_for_each(call, kd_life_cycle.step, kd_life_cycle.step + KD_MOST_CALLS) \
		if (*call)

/* Make every call of a step. */
#define kd_run(step, ...)                      \
	do {                                   \
		kd_for_each_call(call_, step)  \
			(*call_)(__VA_ARGS__); \
	} while (0)

/* Make the calls of a step until one returns other than 0, and give that result. */
#define kd_try(step, ...)                                           \
	({                                                          \
		int result_ = 0;                                    \
		kd_for_each_call(call_, step)                       \
			result_ = result_ ?: (*call_)(__VA_ARGS__); \
		result_;                                            \
	})
