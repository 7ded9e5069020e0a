/* SPDX-License-Identifier: GPL-2.0 */
/* Kernel views for confined programs. */
#pragma once

#include "facts.h"

/* A task's view state lies at the far end of its kernel stack, after STACK_END_MAGIC. */
#define KD_VIEW_STATE_OFFSET 8
#define KD_VIEW_DEPTH (KD_VIEW_STATE_OFFSET + 4)

#ifndef __ASSEMBLER__
#include "tables/policy.h"

#define KD_SHADOW_FRAMES 64
/* The tag of an unconfined task whose calls an audit counts. No program has this tag. */
#define KD_BYSTANDER 1

/* Per-task view state. The kernel hands out stacks zeroed, and zeroes mean "not confined". */
struct kd_view_state {
	u32 tag;
	/* The depth of the shadow stack. The task is hardened while this is not 0. */
	u8 depth;
	/* Stops recursion: the monitor may call hooked functions while it judges. */
	bool is_inside;
	u16 epoch;
	/* A hash of the executable's path. */
	u64 executable;
	/* The shadow stack: each return address's offset in the kernel stack, and its value. */
	u16 offsets[KD_SHADOW_FRAMES];
	s32 addresses[KD_SHADOW_FRAMES];
};

static inline struct kd_view_state *kd_view_state_of(const union task_struct *task)
{
	return (void *)(*(char **)(task->bytes + OFFSET__task_struct__stack) +
			KD_VIEW_STATE_OFFSET);
}

/* views.c, entry.S */
extern u16 kd_view_epoch;
extern char kd_view_return[], kd_view_refusal[];
const struct kd_program *kd_program_tagged(const struct kd_policy *policy, u32 tag);
ulong kd_view_enter(ulong site, ulong *top, ulong from);

/* hooks.c. All but the first need kd_lock. */
bool kd_view_is_checked(u32 function);
int kd_views_prepare(const struct kd_policy *policy, bool audit, char *refusal);
void kd_views_settle(void);
u32 kd_views_stuck(void);
void kd_views_status(struct kd_status *status);

/* returns.c. These need kd_lock, and readable code. */
void kd_returns_follow(bool (*is_wanted)(u32 function), bool may_add);
bool kd_has_patched_return(u32 function, u32 *next);
u32 kd_returns_patched(void);
void kd_returns_status(struct kd_status *status);

/* tasks.c. These need kd_lock. */
int kd_view_states_start(const struct kd_policy *policy, char *refusal);
void kd_view_states_follow(void);

/* profile.c */
int kd_profile_init(void);
void kd_profile_exit(void);
void kd_profile_count(u32 function);
void kd_profile_reach(const struct kd_program *program, u32 call, u32 function);
void kd_profile_module(const struct kd_program *program, const char *name);

/* For the check of a policy, and for kofferdam-ctl. */
#if KD_VIEWS
const char *kd_views_check(const struct kd_policy *policy);
bool kd_get_program(struct kd_program_state *state);
bool kd_get_view_record(struct kd_view_record *record);
#else
static inline const char *kd_views_check(const struct kd_policy *policy __unused)
{
	return "this gatekeeper has no views";
}

static inline bool kd_get_program(struct kd_program_state *state __unused)
{
	return false;
}

static inline bool kd_get_view_record(struct kd_view_record *record __unused)
{
	return false;
}
#endif
#endif
