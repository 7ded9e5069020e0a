/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Sealed credentials. A cred is a draft from when it is prepared until a task gets it, and only a
 * draft can be filled in. This folder is built only for a bundle that seals them.
 */
#pragma once

#include "facts.h"

/* A task's first place in the roll is its address shifted by this, under the mask. */
#define KD_SHADOW_SHIFT 8
/* A stash of references is a cred's address plus their number, which is never 0. */
#define KD_REF_CACHE_MOST 63
/* Each has a cache line. Its offset is a product, shifted by the second, under a mask. */
#define KD_REF_CACHE_SHIFT 6
#define KD_REF_CACHE_MOST_BITS 16
#define KD_REF_CACHE_HASH_SHIFT (32 - KD_REF_CACHE_MOST_BITS - KD_REF_CACHE_SHIFT)
#define KD_REF_CACHE_FACTOR 0x61c88647

#ifndef __ASSEMBLER__
#include "memory.h"
#include "pks/owner.h"
#include "pks/rights.h"

#define KD_COUNT_SITE_BITS 8
#define KD_SHADOW_TABLES 16
#define KD_CREDS_OWNER "credentials"

union cred {
	BYTES(SIZE__cred);
	MEMBER(cred, uid, u32);
	MEMBER(cred, user, const char *);
	MEMBER(cred, user_ns, const char *);
	MEMBER(cred, non_rcu, int);
	/* Its rcu_head, while the pool sorts unused creds. */
	struct {
		char before_link[OFFSET__cred__rcu];
		struct list_head link;
	};
	/* The bytes of its rcu_head that non_rcu leaves free. */
	struct {
		char before_maker[OFFSET__cred__non_rcu + sizeof(int)];
		/* The low half of the address in a module that prepared it, or 0. */
		s32 maker;
	};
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

/* A module has prepared it. Its task may write it from anywhere, and to commit it is doubtful. */
#define KD_UNCOMMITTED_LOOSE 1UL
/* It is from before apply, and may be a draft of any task. */
#define KD_UNCOMMITTED_EARLY 2UL
#define KD_UNCOMMITTED_FLAGS 3UL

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

/* Dead or unused creds. */
struct kd_cred_list {
	union cred *first;
	ulong count;
};

static inline void kd_cred_push(struct kd_cred_list *list, union cred *cred)
{
	cred->next = list->first;
	list->first = cred;
	list->count++;
}

static inline union cred *kd_cred_pop(struct kd_cred_list *list)
{
	union cred *cred = list->first;

	if (cred) {
		list->first = cred->next;
		list->count--;
	}
	return cred;
}

/* The unused creds in one NUMA node's memory that no CPU has cached. */
struct kd_cred_node {
	/* A ticket lock. A CPU takes it once for a batch of creds. */
	u32 tickets, serving;
	struct kd_cred_list spare;
	/* The fewest that there have been since the keeper last looked. */
	ulong fewest;
	/* How many the last attempt to give some back left, in slabs that are partly in use. */
	ulong stuck;
	/* The node whose creds this one's CPUs take, which is another only if memory is short. */
	u32 source;
	bool needs_refill;
} __attribute__((aligned(64)));

struct kd_cred_cpu {
	/* Another CPU takes this only to empty the caches, or to finish a batch for RCU. */
	bool locked, own_batch_is_queued;
	/* How many batches from the heap RCU has, and the creds for the next batch. */
	u32 batches;
	struct kd_cred_list dying;
	/* For each node, a cache of unused creds. */
	struct kd_cred_list spare[];
};

/* What only the monitor writes, at the price of the sealed key alone. */
struct kd_sealed {
	/* The roll. Each table is twice the size of the one before. */
	struct kd_shadow_table {
		/* A row is free if it has no task. */
		struct kd_row {
			const union task_struct *task;
			union cred *cred;
		} *rows;
		ulong mask;
	} shadow[KD_SHADOW_TABLES];
	u32 shadow_tables;
	bool shadow_is_crowded;
	/* While apply fills the roll, it and commit_creds() take the lock to write a row. */
	bool is_enrolling, enrolment_locked;
	/* The pool has been empty, and a cred has come from the kernel's cache instead. */
	bool has_unkeyed;
	struct kd_cred_node *nodes;
	void *cpus;
	ulong cpu_bytes;
	/* For each CPU, a batch in the general heap, where RCU can write it. */
	struct kd_cred_batch *own_batches;
	/* Instructions of modules that have faulted on a count. */
	ulong count_sites[1 << KD_COUNT_SITE_BITS];
	/* Objects that wait for a revert, and how many the pool's slabs hold. */
	union cred *retired;
	ulong objects;
};

extern struct kd_sealed *kd_sealed;
extern union kmem_cache *cred_jar;
extern union cred init_cred;
void kmem_cache_free(union kmem_cache *cache, void *object);
/* The vault may be used while the first holds, and interrupts are off. */
extern bool kd_creds_on, kd_creds_sealed;

static inline struct kd_cred_cpu *kd_cred_cpu(u32 cpu)
{
	return kd_sealed->cpus + cpu * kd_sealed->cpu_bytes;
}

/* state.c. The first three need kd_lock. */
int kd_creds_start(void);
void kd_creds_stop(void);
void kd_creds_dissolve(void);
void kd_creds_seal(void);
long kd_creds_work(void);
struct kd_held kd_creds_enter(void);
u32 kd_creds_open(void);
void kd_creds_close(u32 previous);

/* pool.c */
void kd_cred_pool_start(void);
void kd_cred_pool_fill(void);
long kd_cred_pool_work(void);
void kd_cred_pool_dissolve(void);
ulong kd_cred_pool_spare(void);
ulong kd_cred_pool_shrink(ulong most);
void kd_cred_pool_add(u32 node, struct kd_cred_list *creds);
void kd_cred_retire(union cred *cred);
bool kd_is_genuine_cred(const union cred *cred);

/* slabs.c */
int kd_cred_slabs_take(u32 node, bool is_patient);
ulong kd_cred_slabs_return(u32 node, struct kd_cred_list *creds);

/* rcu.c */
bool kd_cred_batches_start(struct kd_sealed *sealed);
void kd_cred_batches_dissolve(void);

/* adopt.c */
struct kd_early_creds {
	ulong *addresses;
	ulong count, room;
};
extern ulong kd_adopted_count;
bool kd_creds_find(struct kd_early_creds *found);
bool kd_creds_adopt(struct kd_early_creds *found);
void kd_creds_disown(void);
union cred *kd_adopted_cred(ulong address);
bool kd_is_adopted_page(ulong address);
union cred *kd_cred_at(ulong address);

/* tasks.c */
void kd_creds_enrol_tasks(void);

/* shadow.c */
bool kd_shadow_start(void);
void kd_shadow_stop(void);
void kd_shadow_dissolve(void);
void kd_shadow_work(void);
struct kd_row *kd_row_of(const union task_struct *task);
void kd_row_add(const union task_struct *task);
void kd_shadow_record(const union task_struct *task);
bool kd_shadow_refuses(struct kd_row *row, bool may_override);

/* modules.c */
ulong kd_calling_module(struct pt_regs *regs);
bool kd_module_commits_creds(ulong code);
bool kd_module_prepares_creds(ulong code);

/* ref_cache.c */
void kd_ref_caches_start(void);
void kd_ref_caches_dissolve(void);
bool kd_is_ref_cached(union cred *cred);
void kd_ref_cache_fill(union cred *cred);
void kd_ref_cache_empty(union cred *cred);
void kd_ref_caches_empty(void);
long kd_ref_caches_work(void);

/* rewrite.c */
void kd_count_site_note(ulong address);
long kd_count_sites_rewrite(void);

/* writes.c */
struct kd_violation;
enum kd_cred_verdict {
	KD_CRED_REFUSED,
	/* As far as the general heap is open to the writer. */
	KD_CRED_PERMITTED,
	KD_CRED_DONE,
};
ulong kd_token_of(const union task_struct *task);
bool kd_is_own_uncommitted(const union cred *cred);
bool kd_is_cred_caller(ulong address);
bool kd_is_under_cred_caller(void);
enum kd_cred_verdict kd_cred_write(struct kd_violation *violation, u64 word);

/* Is a sealed page that is no table one of creds? The image's data has the key too. */
static inline bool kd_is_for_creds(u32 key, ulong address)
{
	return KD_SEALS_CREDS && key == KD_KEY_SEALED && !kd_is_core_data(address);
}

/* For kofferdam-ctl. Needs kd_lock. */
#if KD_SEALS_CREDS
bool kd_creds_check(struct kd_creds *creds);
#else
static inline bool kd_creds_check(struct kd_creds *creds __unused)
{
	return false;
}
#endif
#endif
