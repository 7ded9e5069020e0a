// SPDX-License-Identifier: GPL-2.0
/*
 * New creds come from slabs of the kernel's own cache of which the monitor has taken every object.
 * So no other kind shares their pages, though that cache is merged with others, and after a revert
 * the kernel can free them as it does any.
 */
#include "monitor.h"

/* The keeper has at least this many ready, for callers who cannot change keys themselves. */
#define RESERVE 16
#define SURPLUS 1024
#define LEAST_HAUL 128
#define LARGEST_HAUL (1 << 13)
#define KEEPER_MILLISECONDS 1000

union callback_head {
	BYTES(SIZE__callback_head);
};

union task_memcg {
#if HAS__root_mem_cgroup
	MEMBER(task_struct, active_memcg, void *);
#endif
	char unused;
};

extern void *root_mem_cgroup;
void kmem_cache_free(union kmem_cache *cache, void *object);
void sort(void *items, ulong count, ulong size, int (*compare)(const void *, const void *),
	  void *swap);
void call_rcu(void *head, void (*function)(void *head));
void put_cred_rcu(void *head);

/* Freed creds come here. That goes on after kd_creds_on, for as long as their pages have a key. */
static bool is_collecting;
/* How many were left by the last attempt to give some back, in slabs that are partly in use. */
static ulong stuck __core_writes;
static union callback_head batch __core_writes;

static struct kd_held lock(void)
{
	struct kd_held held = kd_creds_enter();

	kd_spin_lock(&kd_vault->locked);
	return held;
}

static void unlock(struct kd_held held)
{
	store_release(kd_vault->locked, false);
	kd_leave(held);
}

/* For the vault's lists, these two need the lock. */
static void push(union cred **list, union cred *cred)
{
	cred->next = *list;
	*list = cred;
}

static union cred *pop(union cred **list)
{
	union cred *cred = *list;

	if (cred)
		*list = cred->next;
	return cred;
}

static void add_spares(union cred **creds, ulong count, long more)
{
	struct kd_held held = lock();

	kd_for_each(cred, creds, creds + count)
		push(&kd_vault->spare, *cred);
	kd_vault->spares += count;
	kd_vault->objects += more;
	unlock(held);
}

static union cred *take(ulong spared)
{
	struct kd_held held = lock();
	union cred *cred = kd_vault->spares > spared ? pop(&kd_vault->spare) : NULL;

	kd_vault->spares -= cred != NULL;
	if (kd_vault->spares < RESERVE)
		kd_keeper_wake();
	unlock(held);
	return cred;
}

static bool has_surplus(void)
{
	return READ_ONCE(kd_vault->spares) > SURPLUS + 2 * READ_ONCE(stuck);
}

static int compare(const void *a, const void *b)
{
	return (*(const ulong *)a > *(const ulong *)b) - (*(const ulong *)a < *(const ulong *)b);
}

/* The objects of one slab, in a list that is sorted. */
struct group {
	union cred **first;
	ulong count, start, size;
};

static bool next_group(struct group *group, union cred **end)
{
	const union page *slab;

	if ((group->first += group->count) == end)
		return false;
	slab = head_page(page_at((ulong)*group->first));
	group->start = page_address(slab);
	group->size = kd_slab_bytes(slab);
	for (group->count = 1; group->first + group->count < end; group->count++)
		if ((ulong)group->first[group->count] - group->start >= group->size)
			break;
	return true;
}

static bool is_whole(const struct group *group)
{
	return group->count == group->size / cred_jar->size;
}

static void give_back(const struct group *group)
{
	kd_for_each(cred, group->first, group->first + group->count)
		kmem_cache_free(cred_jar, *cred);
}

/* A free place beside a cred from before is kept, or each write to its next user would fault. */
static void retire(const struct group *group)
{
	struct kd_held held = lock();

	kd_for_each(cred, group->first, group->first + group->count)
		push(&kd_vault->retired, *cred);
	unlock(held);
}

/* What is not a whole slab goes on a list, or the cache would hand it out again. */
static bool keep(const struct group *group, union cred **held)
{
	if (kd_is_adopted_page(group->start)) {
		retire(group);
	} else if (!is_whole(group)) {
		kd_for_each(cred, group->first, group->first + group->count)
			push(held, *cred);
	} else if (kd_retag(group->start, group->size, KD_KEY_SEALED)) {
		add_spares(group->first, group->count, group->count);
		return true;
	} else if (kd_retag(group->start, group->size, KD_KEY_HEAP)) {
		give_back(group);
	}
	return false;
}

/* Whoever happens to need a cred is not to be charged for them all. */
static ulong allocate(union cred **creds, ulong wanted)
{
	ulong count = 0;
#if HAS__root_mem_cgroup
	union task_memcg *task = (void *)current_task();
	void *group = task->active_memcg;

	task->active_memcg = root_mem_cgroup;
#endif
	while (count < wanted &&
	       (creds[count] = kmem_cache_alloc(cred_jar, GFP_KERNEL | GFP__ZERO)))
		count++;
#if HAS__root_mem_cgroup
	task->active_memcg = group;
#endif
	sort(creds, count, sizeof(*creds), compare, NULL);
	return count;
}

/* The cache hands out what is left of its slabs first, so this may have to ask for more. Sleeps. */
static bool grow(void)
{
	long *users = kd_heap_enter();
	union cred *held = NULL;
	bool has_grown = false;
	ulong wanted = LEAST_HAUL;
	u32 previous;

	if (!users)
		return false;
	/* The slab allocator writes free objects, beside creds from before too. */
	previous = kd_creds_open();
	for (bool goes_on = true; goes_on; wanted *= wanted < LARGEST_HAUL ? 4 : 1) {
		union cred **creds = vzalloc(wanted * sizeof(*creds));
		ulong count = creds ? allocate(creds, wanted) : 0;

		goes_on = count == wanted;
		for (struct group group = { .first = creds }; next_group(&group, creds + count);) {
			/* If a whole one cannot be keyed, nor can the next. */
			goes_on &= !is_whole(&group) || kd_is_adopted_page(group.start);
			has_grown |= keep(&group, &held);
		}
		vfree(creds);
	}
	for (union cred *cred; (cred = pop(&held));)
		kmem_cache_free(cred_jar, cred);
	kd_creds_close(previous);
	kd_heap_leave(users);
	return has_grown;
}

static void trim(ulong most)
{
	union cred **creds = vzalloc(most * sizeof(*creds));
	ulong count = 0;
	u32 previous;

	if (!creds)
		return;
	previous = kd_creds_open();
	while (count < most && (creds[count] = take(SURPLUS / 4)))
		count++;
	kd_creds_close(previous);
	sort(creds, count, sizeof(*creds), compare, NULL);
	stuck = 0;
	for (struct group group = { .first = creds }; next_group(&group, creds + count);)
		if (!is_whole(&group)) {
			stuck += group.count;
			add_spares(group.first, group.count, 0);
		} else if (kd_retag(group.start, group.size, KD_KEY_HEAP)) {
			add_spares(NULL, 0, -group.count);
			give_back(&group);
		}
	vfree(creds);
}

void kd_cred_pool_tend(void)
{
	static bool has_hauled __core_writes;
	ulong spares = READ_ONCE(kd_vault->spares);

	/* The first time after creds were adopted, this takes the free places beside them. */
	if (spares < RESERVE || (kd_creds_sealed && !has_hauled))
		grow();
	has_hauled = kd_creds_sealed;
	if (spares < stuck)
		stuck = spares;
	if (has_surplus())
		trim(spares);
}

bool kd_cred_pool_start(void)
{
	kd_set(is_collecting, true);
	return grow();
}

static __attribute__((noinline)) union cred *take_slowly(u32 gfp)
{
	union cred *cred = NULL;

	while (!cred && kd_may_retag(gfp) && grow())
		cred = take(0);
	for (u32 left = KEEPER_MILLISECONDS; !cred && left && READ_ONCE(kd_creds_on); left -= 10) {
		msleep(10);
		cred = take(0);
	}
	return cred;
}

/* In place of kmem_cache_alloc(), inside a hook that has opened the key. It may sleep. */
void *kd_hook_new_cred(union kmem_cache *cache, u32 gfp)
{
	union cred *cred;
	long *users;

	if (cache != cred_jar)
		return kmem_cache_alloc(cache, gfp);
	while (!READ_ONCE(kd_creds_on) || !(users = kd_heap_enter())) {
		cred = kmem_cache_alloc(cache, gfp);
		if (!cred || !READ_ONCE(kd_creds_on))
			return cred;
		/* The pool has come on meanwhile, so apply may have missed this one. */
		kmem_cache_free(cache, cred);
	}
	cred = take(0) ?: take_slowly(gfp);
	kd_heap_leave(users);
	if (cred)
		return memset(cred, 0, sizeof(*cred));
	return READ_ONCE(kd_creds_on) ? NULL : kmem_cache_alloc(cache, gfp);
}

/* In place of kmem_cache_free(). Any context but an NMI. */
void kd_hook_free_cred(union kmem_cache *cache, union cred *cred)
{
	ulong flags = irq_save();
	bool is_kept = cache == cred_jar && READ_ONCE(is_collecting);

	if (is_kept && kd_key_at((ulong)cred) == KD_KEY_SEALED &&
	    !kd_is_adopted_page((ulong)cred)) {
		add_spares(&cred, 1, 0);
		if (has_surplus())
			kd_keeper_wake();
	} else if (is_kept) {
		/* It is from before apply, and its page may have the key or be about to get it. */
		retire(&(struct group){ .first = &cred, .count = 1 });
	}
	irq_restore(flags);
	if (!is_kept)
		kmem_cache_free(cache, cred);
}

static void drain(void *head);

/* Needs the lock. */
static bool begin_batch(void)
{
	kd_vault->draining = kd_vault->dying;
	kd_vault->dying = NULL;
	return kd_vault->is_draining = kd_vault->draining;
}

/* RCU's callback. */
static void drain(void *head __unused)
{
	u32 previous = kd_creds_open();
	struct kd_held held;
	bool has_more;

	for (union cred *cred; (cred = pop(&kd_vault->draining));)
		put_cred_rcu(cred->bytes + OFFSET__cred__rcu);
	held = lock();
	has_more = begin_batch();
	unlock(held);
	if (has_more)
		call_rcu(&batch, drain);
	kd_creds_close(previous);
}

/* In place of call_rcu(), which would link its queue through the creds, and fault on each. */
void kd_hook_retire_cred(char *head, void (*function)(void *head))
{
	ulong flags = irq_save();
	bool is_ours = READ_ONCE(kd_creds_on) && function == put_cred_rcu, is_first = false;

	if (is_ours) {
		struct kd_held held = lock();

		push(&kd_vault->dying, (void *)head - OFFSET__cred__rcu);
		is_first = !kd_vault->is_draining && begin_batch();
		unlock(held);
	}
	irq_restore(flags);
	if (!is_ours)
		call_rcu(head, function);
	else if (is_first)
		call_rcu(&batch, drain);
}

void kd_cred_pool_dissolve(void)
{
	while (load_acquire(kd_vault->is_draining))
		msleep(10);
	is_collecting = false;
	/* Whoever uses the vault has interrupts off. */
	kick_all_cpus_sync();
	for (union cred *cred; (cred = pop(&kd_vault->spare) ?: pop(&kd_vault->retired));)
		kmem_cache_free(cred_jar, cred);
	stuck = 0;
}
