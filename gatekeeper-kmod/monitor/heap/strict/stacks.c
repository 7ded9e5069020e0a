// SPDX-License-Identifier: GPL-2.0
/*
 * Private stacks. Each entry into a strict compartment takes one and gives it back, in any context,
 * so there is no lock. An entry looks on its own CPU, then among the free stacks, and then makes
 * one.
 */
#include "kernel/wakers.h"
#include "pks/cpu.h"
#include "pks/pages.h"
#include "events/ring.h"
#include "heap/heap.h"
#include "heap/pools.h"
#include "heap/strict/private.h"

#define SIZE KD_THREAD_SIZE
/* The refill thread keeps this many stacks free, beyond those held back for atomic context. */
#define READY 4
#define MOST_HELD_BACK 128
/* The last slots are for callers that cannot wait until a stack is given back. */
#define SLOTS_FOR_WAITERS (KD_STACKS - 4 * MOST_HELD_BACK)
/* Besides the spare that gates take, each CPU caches this many stacks for each compartment. */
#define CACHED 8
/* The most stacks that are freed with one TLB flush. */
#define BATCH 64
/* A wait for a stack is reported after this many sleeps, each of a millisecond or more. */
#define LONG_WAIT 1000
/* Not one of the kernel's stack types, so a backtrace gives it no name. */
#define STACK_TYPE_PRIVATE 31
#define VISITS_SHIFT 32
#define MOST_VISITS 64

union task_sections {
	MEMBER(task_struct, pagefault_disabled, int);
};

enum state {
	VACANT,
	/* The stack is being mapped or unmapped. */
	CHANGING,
	/* An entry is using the stack, or it is a CPU's spare. */
	IN_USE,
	CACHED_BY_CPU,
	/* Plus the compartment's index, so that one cmpxchg claims a stack of the right owner. */
	FREE,
};

/* The highest slot of kd_stacks that has been used. */
static u32 highest_slot __core_writes;
static long free_counts[KD_STRICT] __core_writes;
/* Each CPU's cached stacks. The array has the core's key. */
static struct kd_stack *(*caches)[KD_STRICT][CACHED];

_Static_assert(sizeof(kd_stacks) / 8 <= 1 << (63 - KD_DOMAIN_STACK_SHIFT),
	       "cur_domain is too short");

#define for_each_stack(stack) \
	kd_for_each(stack, kd_stacks + 1, kd_stacks + 1 + load_acquire(highest_slot))

static ulong bottom(const struct kd_stack *stack)
{
	return stack->top + KD_HEADROOM - SIZE;
}

static long held_back(void)
{
	return nr_cpu_ids < MOST_HELD_BACK / 4 ? 4 * nr_cpu_ids : MOST_HELD_BACK;
}

/* Is the task in any section that must be left before it may sleep? */
bool kd_is_atomic(void)
{
	const union task_sections *task = (void *)current_task();

	return preempt_count() & ~PREEMPT_NEED_RESCHED || current_task()->rcu_read_lock_nesting ||
	       task->pagefault_disabled;
}

static bool can_wait(void)
{
	return kd_can_sleep() && !kd_is_atomic();
}

static bool change_state(struct kd_stack *stack, u16 from, u16 to)
{
	return READ_ONCE(stack->state) == from &&
	       __atomic_compare_exchange_n(&stack->state, &from, to, false, __ATOMIC_ACQUIRE,
					   __ATOMIC_RELAXED);
}

static bool is_mapped(const struct kd_stack *stack)
{
	return load_acquire(stack->state) >= IN_USE;
}

static const struct kd_sgt_compartment *owner_of(u32 index)
{
	const struct kd_sgt_compartment *compartment = kd_sgt.compartments;

	while (!kd_is_strict(compartment->rights) || compartment->strict_index != index)
		compartment++;
	return compartment;
}

static struct kd_stack *claim_slot(u32 limit)
{
	kd_for_each(stack, kd_stacks + 1, kd_stacks + limit)
		if (change_state(stack, VACANT, CHANGING)) {
			u32 number = stack - kd_stacks, was = READ_ONCE(highest_slot);

			while (was < number &&
			       !__atomic_compare_exchange_n(&highest_slot, &was, number, false,
							    __ATOMIC_RELEASE, __ATOMIC_RELAXED))
				;
			return stack;
		}
	return NULL;
}

/* Make a stack in one of the first `limit` slots, and return it as IN_USE; or NULL. Any context. */
static struct kd_stack *make(u32 index, u32 limit, u32 gfp)
{
	const struct kd_sgt_compartment *owner = owner_of(index);
	long *users = preempt_count() & PREEMPT_NMI ? NULL : kd_heap_enter();
	struct kd_stack *stack = users ? claim_slot(limit) : NULL;
	bool has_memory = stack && kd_stack_map(stack - kd_stacks, owner->open_key, gfp);

	kd_heap_leave(users);
	if (has_memory) {
		stack->top = kd_stack_bottom(stack - kd_stacks) + SIZE - KD_HEADROOM;
		stack->cur_domain = owner->rights | (ulong)((ulong *)stack - (ulong *)kd_stacks)
							    << KD_DOMAIN_STACK_SHIFT;
		stack->index = index;
		stack->spare = (ulong)&kd_this_cpu->spares[index];
	}
	if (stack)
		store_release(stack->state, has_memory ? IN_USE : VACANT);
	return has_memory ? stack : NULL;
}

/* One instruction, so that neither an interrupt nor a migration can split it. */
static struct kd_stack *swap_spare(u32 index, struct kd_stack *stack)
{
	asm volatile("xchg %0, %1" : "+r"(stack), "+m"(kd_this_cpu->spares[index]) : : "memory");
	return (long)stack < 0 ? stack : NULL;
}

static struct kd_stack *take_cached(u32 cpu, u32 index)
{
	kd_for_each(slot, caches[cpu][index], caches[cpu][index] + CACHED) {
		struct kd_stack *stack =
			READ_ONCE(*slot) ? __atomic_exchange_n(slot, NULL, __ATOMIC_ACQUIRE) : NULL;

		if (stack) {
			WRITE_ONCE(stack->state, IN_USE);
			return stack;
		}
	}
	return NULL;
}

/* Take a free stack; or return NULL if that would leave fewer than `kept`. */
static struct kd_stack *take_free(u32 index, long kept)
{
	long left = atomic_add(free_counts[index], -1);

	if (left < held_back() + READY)
		kd_refill_wake();
	/* The decrement has reserved one free stack for us, so this search ends. */
	while (left >= kept)
		for_each_stack(stack)
			if (change_state(stack, FREE + index, IN_USE))
				return stack;
	atomic_add(free_counts[index], 1);
	return NULL;
}

/* Gates too take a spare with an exchange, which is always atomic. */
static struct kd_stack *take_from_others(u32 index)
{
	kd_for_each_possible_cpu(cpu) {
		struct kd_stack *stack = take_cached(cpu, index);
		long spare;

		if (stack)
			return stack;
		if ((spare = __atomic_exchange_n(&kd_cpu(cpu)->spares[index], 0,
						 __ATOMIC_ACQUIRE)) < 0)
			return (void *)spare;
	}
	return NULL;
}

/*
 * Take a stack for an entry; NULL if the strict level is off. Never reclaims, since the caller may
 * hold any lock. Never depends on the refill thread, whose reclaim may be waiting for the caller's
 * work.
 */
struct kd_stack *kd_stack_take(u32 index)
{
	bool waits = can_wait();

	for (u32 round = 0; kd_strict_is_on(); round++) {
		struct kd_stack *stack = swap_spare(index, NULL);

		stack = stack ?: take_cached(cpu_number(), index);
		stack = stack ?: take_free(index, waits ? held_back() : 0);
		if (waits)
			stack = stack
					?: make(index, SLOTS_FOR_WAITERS,
						round ? KD_GFP_LAST_RESORT : GFP__HIGH);
		else
			stack = stack ?: make(index, KD_STACKS, KD_GFP_LAST_RESORT);
		if ((stack = stack ?: take_from_others(index)))
			return stack;
		if (round == LONG_WAIT)
			kd_notice("%s: an entry is waiting for a private stack; %u are in use",
				  owner_of(index)->name, kd_stacks_count(owner_of(index)));
		if (waits)
			msleep(1);
		else if (kd_strict_is_on())
			panic("kofferdam: no private stack is left for a caller that cannot wait\n");
	}
	return NULL;
}

static void put_free(struct kd_stack *stack)
{
	u32 index = stack->index;

	store_release(stack->state, FREE + index);
	atomic_add(free_counts[index], 1);
}

/* Give a stack back. `stack` may be NULL. */
void kd_stack_give(struct kd_stack *stack)
{
	struct kd_stack **slots;

	if (!stack || !(stack = swap_spare(stack->index, stack)))
		return;
	slots = caches[cpu_number()][stack->index];
	WRITE_ONCE(stack->state, CACHED_BY_CPU);
	kd_for_each(slot, slots, slots + CACHED) {
		struct kd_stack *none = NULL;

		if (__atomic_compare_exchange_n(slot, &none, stack, false, __ATOMIC_RELEASE,
						__ATOMIC_RELAXED))
			return;
	}
	put_free(stack);
}

static bool is_idle(const struct kd_stack *stack)
{
	if (READ_ONCE(stack->state) != IN_USE || READ_ONCE(stack->is_ruined))
		return true;
	kd_for_each_possible_cpu(cpu)
		if (READ_ONCE(kd_cpu(cpu)->spares[stack->index]) == (long)stack)
			return true;
	return false;
}

/* Has every entry that was under way at the call returned since? */
bool kd_stacks_are_idle(void)
{
	for_each_stack(stack)
		if (!is_idle(stack))
			return false;
	return true;
}

/* Reclaim must not wait for a file system that is waiting for the refill thread. */
static struct kd_stack *make_ahead(u32 index, u32 limit)
{
	return make(index, limit, (GFP_KERNEL & ~(GFP__IO | GFP__FS)) | GFP__NORETRY);
}

/* Before the strict level is on, give each CPU its spare stacks, so that all can enter at once. */
void kd_stacks_deal(void)
{
	kd_for_each_possible_cpu(cpu)
		for (u32 index = 0; index < KD_STRICT; index++)
			if (kd_cpu(cpu)->spares[index] >= 0)
				kd_cpu(cpu)->spares[index] = (long)make_ahead(index, KD_STACKS / 2);
}

/* Fill the reserve of free stacks. Once the strict level is on, only the refill thread may call. */
bool kd_stacks_refill(void)
{
	for (u32 index = 0; index < KD_STRICT; index++)
		while (READ_ONCE(free_counts[index]) < held_back() + READY) {
			struct kd_stack *stack = make_ahead(index, SLOTS_FOR_WAITERS);

			if (!stack)
				return false;
			put_free(stack);
		}
	return true;
}

/* In the refill thread. */
long kd_stacks_work(void)
{
	if (kd_strict_is_on())
		kd_stacks_refill();
	return 0;
}

/* This and kd_stacks_shrink() are for the shrinker, and count in pages. */
ulong kd_stacks_spare(void)
{
	ulong count = 0;

	for (u32 index = 0; index < KD_STRICT; index++) {
		long beyond = READ_ONCE(free_counts[index]) - held_back() - READY;

		count += beyond > 0 ? beyond : 0;
	}
	return count * SIZE / PAGE_SIZE;
}

static ulong unmake_some(u32 index)
{
	const long kept = held_back() + READY;
	union page *pages = NULL;
	struct kd_stack *stack;
	u16 numbers[BATCH];
	ulong count = 0, freed;

	while (count < BATCH && READ_ONCE(free_counts[index]) > kept &&
	       (stack = take_free(index, kept))) {
		WRITE_ONCE(stack->state, CHANGING);
		kd_stack_unmap(numbers[count++] = stack - kd_stacks, &pages);
	}
	freed = kd_stack_pages_free(pages);
	while (count)
		store_release(kd_stacks[numbers[--count]].state, VACANT);
	return freed;
}

ulong kd_stacks_shrink(ulong most)
{
	ulong freed = 0, more;

	/* Until the strict level is on, kd_stacks_key() may be going over the stacks. */
	for (u32 index = 0; index < KD_STRICT && kd_strict_is_on(); index++)
		while (freed < most && (more = unmake_some(index)))
			freed += more;
	return freed;
}

/* Call before the strict level is on. Also rekeys the stacks left from an earlier apply. */
bool kd_stacks_key(void)
{
	ulong size = nr_cpu_ids * sizeof(*caches);

	if (!caches)
		kd_set(caches, vzalloc(size));
	if (!caches || !kd_retag((ulong)caches, size, KD_KEY_CORE) || !kd_stack_area_reserve())
		return false;
	for_each_stack(stack)
		if (is_mapped(stack) &&
		    !kd_retag(bottom(stack), SIZE, owner_of(stack->index)->open_key))
			return false;
	return true;
}

/* Call once no rewritten module is left. */
void kd_stacks_exit(void)
{
	union page *pages = NULL;

	for_each_stack(stack)
		if (is_mapped(stack))
			kd_stack_unmap(stack - kd_stacks, &pages);
	kd_release_keyed(pages);
	kd_stack_area_free();
	vfree(caches);
	kd_for_each_possible_cpu(cpu)
		memset(kd_cpu(cpu)->spares, 0, sizeof(kd_cpu(cpu)->spares));
}

u32 kd_stacks_count(const struct kd_sgt_compartment *compartment)
{
	u32 count = 0;

	for_each_stack(stack)
		count += is_mapped(stack) && (u32)stack->cur_domain == compartment->rights;
	return count;
}

const struct kd_stack *kd_stack_at(ulong address)
{
	const struct kd_stack *stack = &kd_stacks[kd_stack_number(address)];

	return is_mapped(stack) ? stack : NULL;
}

/* The stack named by a strict compartment's kd_cpu.cur_domain, whose top bit is for single steps.
 */
const struct kd_stack *kd_stack_of(u64 cur_domain)
{
	return (void *)((ulong *)kd_stacks + (cur_domain << 1 >> (KD_DOMAIN_STACK_SHIFT + 1)));
}

/* Reads only the first word of `candidate`. */
bool kd_is_activation(const struct kd_activation *candidate)
{
	const struct kd_stack *stack = candidate->stack;

	return within((ulong)stack, kd_stacks, kd_stacks + KD_STACKS) &&
	       stack->activation == candidate;
}

bool kd_is_on_stack(const struct kd_stack *stack, ulong address, ulong size)
{
	return address - bottom(stack) <= SIZE - size;
}

/* Is the address in a guard page of the stack that `cur_domain` names? */
bool kd_is_off_stack(u64 cur_domain, ulong address)
{
	ulong start = bottom(kd_stack_of(cur_domain));

	return address - (start - PAGE_SIZE) < PAGE_SIZE || address - (start + SIZE) < PAGE_SIZE;
}

/*
 * The unwinder gives up on its second visit to a stack, which happens after each gate. So clear its
 * `visited` mask, and count visits in the upper half instead, since a private stack can hold a
 * loop.
 */
int kd_hook_get_stack_info(ulong address, union task_struct *task, union stack_info *info,
			   ulong *visited)
{
	int error = get_stack_info(address, task, info, visited);
	const struct kd_stack *stack = error ? kd_stack_at(address) : NULL;

	if (!stack || (visited && *visited >> VISITS_SHIFT >= MOST_VISITS))
		return error;
	if (visited)
		*visited = ((*visited >> VISITS_SHIFT) + 1) << VISITS_SHIFT;
	info->type = STACK_TYPE_PRIVATE;
	info->begin = bottom(stack);
	info->end = bottom(stack) + SIZE;
	info->next_sp = (ulong)READ_ONCE(stack->activation);
	return 0;
}
