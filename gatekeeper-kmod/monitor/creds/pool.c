// SPDX-License-Identifier: GPL-2.0
/*
 * The pool of unused creds with the sealed key. Each NUMA node lists those in its memory, and each
 * CPU caches part of each list. An unused cred is zeroed but for its link, which satisfies
 * init_on_free.
 */
#include "kernel/nodes.h"
#include "kernel/wakers.h"
#include "pks/pages.h"
#include "heap/heap.h"
#include "creds/creds.h"

/* How many creds move between a CPU and a node at once. */
#define BATCH 32
/* The refill thread keeps this many creds ready, for callers that cannot change keys. */
#define RESERVE 32UL
/* Above SURPLUS creds, the refill thread frees those that stay unused for IDLE_MILLISECONDS. */
#define SURPLUS 1024UL
#define IDLE_MILLISECONDS 1000

/* Freed creds return to the pool. This outlasts kd_creds_on, until their pages lose the key. */
static bool is_collecting;
static bool is_timed __core_writes, is_shrink_wanted __core_writes;

extern const ulong node_states[][SIZE__nodemask_scratch__mask1 / sizeof(ulong)];

static bool has_memory(u32 node)
{
	return node_states[ENUM__node_states__N_NORMAL_MEMORY][node / 64] >> node % 64 & 1;
}

static u32 this_node(void)
{
	u32 node = 0;

#if HAS__numa_node
	asm volatile("mov %%gs:numa_node(%%rip), %0" : "=r"(node));
#endif
	return node < nr_node_ids ? node : 0;
}

/* lock() and unlock() need the sealed key, and interrupts off. */
static void lock(struct kd_cred_node *node)
{
	u32 ticket = atomic_add(node->tickets, 1) - 1;

	while (load_acquire(node->serving) != ticket)
		asm volatile("pause");
}

static void unlock(struct kd_cred_node *node)
{
	store_release(node->serving, node->serving + 1);
}

static ulong spares_of(const struct kd_cred_node *node)
{
	return READ_ONCE(node->spare.count);
}

static bool has_surplus(const struct kd_cred_node *node)
{
	return spares_of(node) > SURPLUS + 2 * READ_ONCE(node->stuck);
}

static void move(struct kd_cred_list *from, struct kd_cred_list *to, ulong most)
{
	for (; most && from->first; most--)
		kd_cred_push(to, kd_cred_pop(from));
}

/* give_to_node() and take_from_node() move at most BATCH creds. Both need the sealed key. */
static void give_to_node(struct kd_cred_node *node, struct kd_cred_list *creds)
{
	ulong flags = irq_save();

	lock(node);
	move(creds, &node->spare, BATCH);
	unlock(node);
	irq_restore(flags);
}

static void take_from_node(struct kd_cred_node *node, struct kd_cred_list *creds, ulong most)
{
	ulong flags = irq_save();

	lock(node);
	move(&node->spare, creds, most < BATCH ? most : BATCH);
	if (node->spare.count < node->fewest)
		node->fewest = node->spare.count;
	if (node->spare.count < node->stuck)
		node->stuck = node->spare.count;
	unlock(node);
	irq_restore(flags);
}

/* Needs the sealed key. */
void kd_cred_pool_add(u32 node, struct kd_cred_list *creds)
{
	while (creds->first)
		give_to_node(&kd_sealed->nodes[node], creds);
}

/* Hold an object back until a revert. Needs the sealed key. */
void kd_cred_retire(union cred *cred)
{
	cred->next = READ_ONCE(kd_sealed->retired);
	while (!__atomic_compare_exchange_n(&kd_sealed->retired, &cred->next, cred, false,
					    __ATOMIC_RELEASE, __ATOMIC_RELAXED))
		;
}

/* Refill a CPU's cache, leaving half of the node's creds for other CPUs. */
static __attribute__((noinline)) void refill(struct kd_cred_list *cache, struct kd_cred_node *local,
					     struct kd_cred_node *source)
{
	take_from_node(source, cache, spares_of(source) / 2 + 1);
	if (spares_of(source) < RESERVE && !READ_ONCE(local->needs_refill)) {
		WRITE_ONCE(local->needs_refill, true);
		kd_refill_wake();
	}
}

/* Interrupts off, with the sealed key open. */
static union cred *take(void)
{
	struct kd_cred_cpu *cpu = kd_cred_cpu(cpu_number());
	u32 node = this_node();
	union cred *cred;

	kd_spin_lock(&cpu->locked);
	if (!cpu->spare[node].first) {
		struct kd_cred_node *local = &kd_sealed->nodes[node];

		if (!spares_of(local))
			node = READ_ONCE(local->source);
		if (!cpu->spare[node].first)
			refill(&cpu->spare[node], local, &kd_sealed->nodes[node]);
	}
	if ((cred = kd_cred_pop(&cpu->spare[node])))
		cred->link = (struct list_head){};
	store_release(cpu->locked, false);
	return cred;
}

static union cred *try_take(void)
{
	struct kd_held held = kd_creds_enter();
	union cred *cred = READ_ONCE(kd_creds_on) ? take() : NULL;

	kd_leave(held);
	return cred;
}

/* Add slabs to a node's pool. Sleeps; the caller must keep the heaps from being turned off. */
static bool grow(u32 node, bool is_unbounded)
{
	u32 previous = kd_creds_open();
	int source = kd_cred_slabs_take(node, is_unbounded);

	if (source != NO_NODE)
		WRITE_ONCE(kd_sealed->nodes[node].source, source);
	if (source != NO_NODE && source != (int)node)
		kd_refill_wake();
	kd_creds_close(previous);
	return source != NO_NODE;
}

static union cred *grow_and_take(u32 gfp)
{
	long *users = kd_may_retag(gfp) ? kd_heap_enter() : NULL;
	union cred *cred = NULL;

	while (users && !cred && READ_ONCE(kd_creds_on) && grow(this_node(), false))
		cred = try_take();
	kd_heap_leave(users);
	return cred;
}

/* Never waits for the refill thread, and falls back on the kernel's cache instead of failing. */
static __attribute__((noinline)) union cred *take_slowly(u32 gfp)
{
	union cred *cred;
	struct kd_held held;

	if (!READ_ONCE(kd_creds_on)) {
		if (!(cred = kmem_cache_alloc(cred_jar, gfp)) || !READ_ONCE(kd_creds_on))
			return cred;
		/* The pool was turned on meanwhile, so apply may have missed this cred. */
		kmem_cache_free(cred_jar, cred);
	}
	if ((cred = try_take() ?: grow_and_take(gfp)))
		return cred;
	cred = kmem_cache_alloc(cred_jar, gfp);
	held = kd_creds_enter();
	if (READ_ONCE(kd_creds_on))
		WRITE_ONCE(kd_sealed->has_unkeyed, true);
	kd_leave(held);
	return cred;
}

/* Replaces kmem_cache_alloc() inside a hook that has opened the sealed key. May sleep. */
void *kd_hook_new_cred(union kmem_cache *cache, u32 gfp)
{
	return cache != cred_jar ? kmem_cache_alloc(cache, gfp) : try_take() ?: take_slowly(gfp);
}

/* Can the kernel have prepared this cred? Interrupts off. */
bool kd_is_genuine_cred(const union cred *cred)
{
	return kd_cred_at((ulong)cred) == cred ||
	       (READ_ONCE(kd_sealed->has_unkeyed) && in_direct_map((ulong)cred) &&
		kd_entry_at((ulong)cred) &&
		head_page(page_at((ulong)cred))->slab_cache == cred_jar);
}

/* Interrupts off, with the sealed key open. */
static void give(union cred *cred)
{
	struct kd_cred_cpu *cpu = kd_cred_cpu(cpu_number());
	u32 node = kd_page_node(page_at((ulong)cred));

	kd_spin_lock(&cpu->locked);
	if (cpu->spare[node].count == 2 * BATCH) {
		give_to_node(&kd_sealed->nodes[node], &cpu->spare[node]);
		if (!READ_ONCE(is_timed) && has_surplus(&kd_sealed->nodes[node]))
			kd_refill_wake();
	}
	kd_cred_push(&cpu->spare[node], cred);
	store_release(cpu->locked, false);
}

/* In place of kmem_cache_free(). Any context but an NMI. */
void kd_hook_free_cred(union kmem_cache *cache, union cred *cred)
{
	struct kd_held held = kd_creds_enter();
	bool is_kept = cache == cred_jar && READ_ONCE(is_collecting);
	/* Until sealing ends, the page of a cred from before apply may yet get the key. */
	bool is_sealed = load_acquire(kd_creds_sealed);
	bool has_key = is_kept && kd_key_at((ulong)cred) == KD_KEY_SEALED;

	if ((is_kept &= has_key || !is_sealed)) {
		memset(cred, 0, sizeof(*cred));
		if (has_key && !kd_is_adopted_page((ulong)cred))
			give(cred);
		else
			kd_cred_retire(cred);
	}
	kd_leave(held);
	if (!is_kept)
		kmem_cache_free(cache, cred);
}

/* Needs the sealed key. */
static void empty_caches(u32 node)
{
	for (u32 number = 0; number < nr_cpu_ids; number++) {
		struct kd_cred_cpu *cpu = kd_cred_cpu(number);
		ulong flags = irq_save();

		kd_spin_lock(&cpu->locked);
		kd_cred_pool_add(node, &cpu->spare[node]);
		store_release(cpu->locked, false);
		irq_restore(flags);
	}
}

/* Free the whole slabs among about `count` of a node's unused creds. Needs the sealed key. */
static void trim(u32 number, ulong count)
{
	struct kd_cred_node *node = &kd_sealed->nodes[number];
	struct kd_cred_list creds = {};

	for (; creds.count < count && spares_of(node) > RESERVE; kd_yield())
		take_from_node(node, &creds, spares_of(node) - RESERVE);
	WRITE_ONCE(node->stuck, kd_cred_slabs_return(number, &creds));
}

/* Do this node's CPUs take another node's creds, though it may have free memory again? */
static bool is_borrowing(u32 node)
{
	return READ_ONCE(kd_sealed->nodes[node].source) != node && has_memory(node);
}

static void refill_node(u32 number, bool is_due, bool must_shrink)
{
	struct kd_cred_node *node = &kd_sealed->nodes[number];
	u32 previous = kd_creds_open();

	if (must_shrink) {
		empty_caches(number);
		trim(number, spares_of(node));
	} else if (is_due && has_surplus(node) && READ_ONCE(node->fewest) > SURPLUS / 4) {
		trim(number, READ_ONCE(node->fewest) - SURPLUS / 4);
	}
	if (is_due)
		WRITE_ONCE(node->fewest, spares_of(node));
	if (is_due && is_borrowing(number))
		WRITE_ONCE(node->source, number);
	if (__atomic_exchange_n(&node->needs_refill, false, __ATOMIC_SEQ_CST) &&
	    spares_of(&kd_sealed->nodes[READ_ONCE(node->source)]) < RESERVE)
		grow(number, true);
	kd_creds_close(previous);
}

/* Runs in the refill thread. Returns the jiffies until it is due again, or 0. */
long kd_cred_pool_work(void)
{
	static struct kd_timer timer __core_writes;
	bool must_shrink = __atomic_exchange_n(&is_shrink_wanted, false, __ATOMIC_SEQ_CST);
	bool is_due = kd_timer_ends(&timer);

	for (u32 node = 0; node < nr_node_ids; node++) {
		if (is_due || must_shrink || READ_ONCE(kd_sealed->nodes[node].needs_refill))
			refill_node(node, is_due, must_shrink);
		if (!timer.due && (has_surplus(&kd_sealed->nodes[node]) || is_borrowing(node)))
			kd_timer_start(&timer, IDLE_MILLISECONDS);
	}
	WRITE_ONCE(is_timed, timer.due != 0);
	return kd_timer_left(&timer);
}

/* For the shrinker: about how many pages the pool could free. Any context. */
ulong kd_cred_pool_spare(void)
{
	ulong flags = irq_save(), count = 0;

	for (u32 number = 0; READ_ONCE(kd_creds_on) && number < nr_node_ids; number++) {
		const struct kd_cred_node *node = &kd_sealed->nodes[number];
		ulong spares = spares_of(node), kept = RESERVE + READ_ONCE(node->stuck);

		count += spares > kept ? spares - kept : 0;
	}
	irq_restore(flags);
	return count * cred_jar->size / PAGE_SIZE;
}

/* Reclaim cannot change keys, so ask the refill thread to free the memory. Any context. */
ulong kd_cred_pool_shrink(ulong most __unused)
{
	if (kd_cred_pool_spare() && !__atomic_exchange_n(&is_shrink_wanted, true, __ATOMIC_SEQ_CST))
		kd_refill_wake();
	return 0;
}

/* kd_cred_pool_fill() and kd_cred_pool_start() need kd_lock. */
void kd_cred_pool_fill(void)
{
	for (u32 node = 0; node < nr_node_ids; node++)
		if (has_memory(node))
			grow(node, true);
}

void kd_cred_pool_start(void)
{
	is_timed = is_shrink_wanted = false;
	kd_set(is_collecting, true);
	kd_cred_pool_fill();
}

static void free_all(union cred *first)
{
	for (union cred *next; first; first = next, kd_yield()) {
		next = first->next;
		kmem_cache_free(cred_jar, first);
	}
}

/* Return every pooled cred to the kernel. Called once no page has a key. */
void kd_cred_pool_dissolve(void)
{
	is_collecting = false;
	/* Wait for users of the sealed state, which all have interrupts off. */
	kick_all_cpus_sync();
	for (u32 node = 0; node < nr_node_ids; node++) {
		empty_caches(node);
		free_all(kd_sealed->nodes[node].spare.first);
	}
	free_all(kd_sealed->retired);
}
