/* SPDX-License-Identifier: GPL-2.0 */
/* Kernel views for confined programs. encode_views.py writes the layouts that a policy has. */
#pragma once

#include "facts.h"

/* A task's badge lies at the far end of its kernel stack, after the word that guards that end. */
#define KD_BADGE_OFFSET 8
#define KD_BADGE_DEPTH (KD_BADGE_OFFSET + 4)

#ifndef __ASSEMBLER__
#include "tables/sgt.h"

#define KD_SHADOW_FRAMES 64
/* The tag of a task that is only counted, in an audit. No program has it. */
#define KD_BYSTANDER 1

/* The kernel hands out stacks zeroed, and that is the badge of a task that is not confined. */
struct kd_badge {
	u32 tag;
	/* Of the shadow stack. The task is hardened while this is not 0. */
	u8 depth;
	/* The monitor is judging, and may call functions that are hooked. */
	bool is_inside;
	u16 epoch;
	/* A hash of the path. */
	u64 executable;
	/* Where each return address is on the stack, and what it was. */
	u16 places[KD_SHADOW_FRAMES];
	s32 addresses[KD_SHADOW_FRAMES];
};

/* A function of vmlinux. It may call those of which it has the number, or a label, as a target. */
struct kd_node {
	/* Its ftrace site from _stext, or 0. */
	u32 site;
	/* KD_NODE_* */
	u32 traits;
	struct kd_rows targets, labels;
};

struct kd_system_call {
	char name[KD_CALL_NAME_SIZE];
	/* What it can reach besides the functions that all can. */
	struct kd_rows own;
};

/* All rows are of the policy's `listed`, but for `modules`. */
struct kd_program {
	char name[KD_NAME_SIZE], cgroup[KD_MAX_PATH];
	/* A hash of the path, or 0. */
	u64 executable;
	/* The tag is a hash of the name, so that a badge outlives a change of policy. */
	u32 tag, user, response, has_profile;
	/* What those modules can call, and what more that makes reachable. */
	struct kd_rows modules, callable, lent;
	/* Of each system call's bitmap of reached functions. The first is empty. */
	u16 bitmaps[KD_SYSTEM_CALLS];
};

struct kd_bitmap {
	u64 words[(KD_FUNCTIONS + 63) / 64];
};

struct kd_policy;
struct kd_rules;

/* For each bucket of the kernel's text, its first row; each row is a function's offset in it. */
extern const u32 kd_function_buckets[];
extern const u16 kd_functions[];

/* The function that holds an address in the kernel's text. */
static inline u32 kd_function_at(ulong address)
{
	ulong offset = address - (ulong)_stext;
	const u32 *bucket = &kd_function_buckets[offset >> KD_BUCKET_SHIFT];
	u32 row = bucket[0];

	while (row < bucket[1] &&
	       (kd_functions[row] & ~KD_FUNCTION_IS_HELPER) <= offset % (1 << KD_BUCKET_SHIFT))
		row++;
	return row - 1;
}

static inline struct kd_badge *kd_badge_of(const union task_struct *task)
{
	return (void *)(*(char **)(task->bytes + OFFSET__task_struct__stack) + KD_BADGE_OFFSET);
}

/* views/views.c, views/entry.S */
extern u16 kd_view_epoch;
extern char kd_view_from_site[], kd_view_return[], kd_view_refusal[];
const char *kd_views_check(const struct kd_policy *policy);
const struct kd_program *kd_program_tagged(const struct kd_policy *policy, u32 tag);
ulong kd_view_enter(ulong site, ulong *top, ulong from);

/* views/hooks.c. All but the first need kd_lock. */
bool kd_view_is_checked(u32 function);
int kd_views_prepare(const struct kd_policy *policy, bool audit, char *refusal);
void kd_views_settle(void);
u32 kd_views_stuck(void);
void kd_views_status(struct kd_status *status);

/* views/returns.c. These need kd_lock, and readable code. */
void kd_returns_follow(bool (*is_wanted)(u32 function), bool may_add);
bool kd_has_patched_return(u32 function, u32 *next);
u32 kd_returns_patched(void);
void kd_returns_status(struct kd_status *status);

/* views/tasks.c. These need kd_lock. */
int kd_badges_start(const struct kd_policy *policy, char *refusal);
void kd_badges_follow(void);
bool kd_get_program(struct kd_program_state *state);

/* views/profile.c */
int kd_profile_init(void);
void kd_profile_exit(void);
void kd_profile_count(u32 function);
void kd_profile_reach(const struct kd_program *program, u32 call, u32 function);
void kd_profile_module(const struct kd_program *program, const char *name);
bool kd_get_sight(struct kd_sight *sight);
#endif
