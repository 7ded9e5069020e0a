/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Sealed credentials. A cred is a draft from when it is prepared until a task gets it, and only a
 * draft can be filled in. Files named creds_* are built only for a bundle that seals them.
 */
#pragma once

#include "facts.h"

/* A task's first place in the roll is its address shifted by this, under the mask. */
#define KD_ROLL_SHIFT 8
/* A stash of references is a cred's address plus their number, which is never 0. */
#define KD_STASH_MOST 63
#define KD_STASH_BITS 9
/* Each has a cache line. */
#define KD_STASH_SHIFT 6
#define KD_STASH_FACTOR 0x61c88647

#ifndef __ASSEMBLER__
#include "memory.h"
#include "abi.h"
#include "rights.h"

#define KD_COUNT_SITE_BITS 8
#define KD_CREDS_OWNER "credentials"

union cred {
	BYTES(SIZE__cred);
	MEMBER(cred, uid, u32);
	MEMBER(cred, user, const char *);
	MEMBER(cred, user_ns, const char *);
	MEMBER(cred, non_rcu, int);
	/* The function in its rcu_head, which the kernel does not use while it lives. */
	struct {
		char before_owner[OFFSET__cred__rcu__func];
		union {
			/* A draft's task and these flags, or 0. */
			ulong owner;
			/* Once it is dead. */
			union cred *next;
		};
	};
};

/* A module has prepared it. Its task may write it from anywhere, and no task can get it. */
#define KD_DRAFT_LOOSE 1UL
/* It is from before apply, and may be a draft of any task. */
#define KD_DRAFT_EARLY 2UL
#define KD_DRAFT_FLAGS 3UL

static inline void *kd_usage_of(union cred *cred)
{
	return cred->bytes + OFFSET__cred__usage;
}

#if SIZE__cred__usage == 8
typedef long kd_usage;
#else
typedef int kd_usage;
#endif

union task_creds {
	MEMBER(task_struct, real_cred, union cred *);
	MEMBER(task_struct, cred, union cred *);
};

static inline union task_creds *kd_creds_of(const union task_struct *task)
{
	return (void *)task;
}

/* What only the monitor writes, at the price of the sealed key alone. */
struct kd_vault {
	/* A row is free if it has no task. */
	struct kd_row {
		const union task_struct *task;
		union cred *cred;
	} *roll;
	bool locked, is_draining;
	/* Unused ones of the pool; objects that wait for a revert; and those that wait for RCU. */
	union cred *spare, *retired, *dying, *draining;
	ulong spares, objects;
	/* Instructions of modules that have faulted on a count. */
	ulong count_sites[1 << KD_COUNT_SITE_BITS];
};

extern struct kd_vault *kd_vault;
extern union kmem_cache *cred_jar;
extern union cred init_cred;
/* The vault may be used while the first holds, and interrupts are off. */
extern bool kd_creds_on, kd_creds_sealed;

/* creds_state.c. The first four need kd_lock. */
int kd_creds_start(void);
void kd_creds_stop(void);
void kd_creds_dissolve(void);
bool kd_creds_check(struct kd_creds *creds);
long kd_creds_tend(void);
struct kd_held kd_creds_enter(void);
u32 kd_creds_open(void);
void kd_creds_close(u32 previous);

/* creds_pool.c */
bool kd_cred_pool_start(void);
void kd_cred_pool_tend(void);
void kd_cred_pool_dissolve(void);

/* creds_adopt.c */
extern ulong kd_adopted_count;
int kd_creds_adopt(void);
void kd_creds_disown(void);
void kd_creds_claim(const union task_struct *task, bool is_second_pass);
bool kd_is_adopted_page(ulong address);
union cred *kd_cred_at(ulong address);

/* creds_roll.c */
ulong kd_roll_bytes(void);
void kd_roll_start(ulong bytes);
void kd_roll_stop(void);
struct kd_row *kd_row_of(const union task_struct *task, bool adds);
struct kd_row *kd_row_for(const union task_struct *task);
bool kd_roll_refuses(struct kd_row *row, bool may_override);

/* creds_counts.c */
bool kd_is_stashed(union cred *cred);
void kd_stash_fill(union cred *cred);
void kd_stash_empty(union cred *cred);
void kd_stashes_empty(void);
long kd_stashes_tend(void);

/* creds_mend.c */
void kd_count_site_note(ulong address);
long kd_count_sites_mend(void);

/* creds_writes.c */
struct kd_violation;
enum kd_cred_verdict {
	KD_CRED_REFUSED,
	/* As far as the general heap is open to the writer. */
	KD_CRED_PERMITTED,
	KD_CRED_DONE,
};
ulong kd_token_of(const union task_struct *task);
bool kd_is_own_draft(const union cred *cred);
bool kd_is_cred_caller(ulong address);
bool kd_is_under_cred_caller(void);
enum kd_cred_verdict kd_cred_write(struct kd_violation *violation, u64 word);
#endif
