/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Sealed credentials. A cred is "uncommitted" from when it is prepared until a task gets it, and
 * can be filled in only then. This folder is built only for a bundle that seals credentials.
 */
#pragma once

#include "facts.h"

/* A task's first probe in the cred shadow table is at byte (task >> KD_SHADOW_SHIFT) & mask. */
#define KD_SHADOW_SHIFT 8
/* A reference cache holds the address of a cred's count plus 1 to 63 references, or 0 if empty. */
#define KD_REF_CACHE_MOST 63
/* Each fills a cache line. ref_cache_of() and entry.S find it by this multiplicative hash. */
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
	/* Overlays the rcu_head while the pool sorts unused creds. */
	struct {
		char before_link[OFFSET__cred__rcu];
		struct list_head link;
	};
	/* Overlays the bytes of the rcu_head that non_rcu leaves free. */
	struct {
		char before_maker[OFFSET__cred__non_rcu + sizeof(int)];
		/* Low half of the address of the module code that prepared the cred, or 0. */
		s32 maker;
	};
	/* Overlays rcu_head.func, which the kernel does not use while the cred lives. */
	struct {
		char before_owner[OFFSET__cred__rcu__func];
		union {
			/* If uncommitted: kd_token_of() its task, and KD_UNCOMMITTED_*. Else 0. */
			ulong owner;
			/* The link in a list of dead or unused creds. */
			union cred *next;
		};
	};
};

/* Prepared by a module. Any code in the owning task may write it, and committing it is doubtful. */
#define KD_UNCOMMITTED_LOOSE 1UL
/* The cred dates from before apply, and may be an uncommitted cred of any task. */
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
	/* The lowest spare.count since the refill thread last looked. */
	ulong fewest;
	/* How many creds the last trim could not free, as their slabs are partly in use. */
	ulong stuck;
	/* The node that this node's CPUs take creds from: itself, unless memory is short. */
	u32 source;
	bool needs_refill;
} __attribute__((aligned(64)));

struct kd_cred_cpu {
	/* Other CPUs take the lock only to empty the caches, or to finish an RCU batch. */
	bool locked, own_batch_is_queued;
	/* How many heap-allocated batches RCU holds, and the dead creds for the next batch. */
	u32 batches;
	struct kd_cred_list dying;
	/* For each node, a cache of unused creds. */
	struct kd_cred_list spare[];
};

/* The sealed state. Only the monitor writes it, and needs only the sealed key to do so. */
struct kd_sealed {
	/* The cred shadow table; see shadow.c. Each part is twice the size of the last. */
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
	/* While apply enrols tasks, it and commit_creds() write rows under enrolment_locked. */
	bool is_enrolling, enrolment_locked;
	/* Some cred came from the kernel's cache, with no key, because the pool was empty. */
	bool has_unkeyed;
	struct kd_cred_node *nodes;
	void *cpus;
	ulong cpu_bytes;
	/* For each CPU, a batch in the general heap, where RCU can write it. */
	struct kd_cred_batch *own_batches;
	/* Module instructions that have faulted on a cred's reference count; see rewrite.c. */
	ulong count_sites[1 << KD_COUNT_SITE_BITS];
	/* Objects held back until a revert; and the number of objects in the pool's slabs. */
	union cred *retired;
	ulong objects;
};

extern struct kd_sealed *kd_sealed;
extern union kmem_cache *cred_jar;
extern union cred init_cred;
void kmem_cache_free(union kmem_cache *cache, void *object);
/* kd_sealed may be used while kd_creds_on is set and interrupts are off. */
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
int kd_cred_slabs_take(u32 node, bool is_unbounded);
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
	/* Allowed if the writer could write the general heap. */
	KD_CRED_PERMITTED,
	KD_CRED_DONE,
};
ulong kd_token_of(const union task_struct *task);
bool kd_is_own_uncommitted(const union cred *cred);
bool kd_is_cred_caller(ulong address);
bool kd_is_under_cred_caller(void);
enum kd_cred_verdict kd_cred_write(struct kd_violation *violation, u64 cur_domain);

/* Does this page, which is not a page table, hold creds? Sealed variables have the same key. */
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
