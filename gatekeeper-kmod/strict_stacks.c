// SPDX-License-Identifier: GPL-2.0
/*
 * Private stacks. Each entry takes one and gives it back, in any context, so there is no lock.
 * They are vmalloc's, between unmapped pages, and stay until the gatekeeper is unloaded.
 */
#include "monitor.h"

#define STACKS 2048
#define SIZE KD_THREAD_SIZE
/* The keeper has this many ready, beyond those that are held back for atomic context. */
#define READY 4
#define MOST_HELD_BACK 128
/* It is none of the kernel's, so a backtrace gives it no name. */
#define STACK_TYPE_PRIVATE 31
#define VISITS_SHIFT 32
#define MOST_VISITS 64

union task_sections {
	MEMBER(task_struct, pagefault_disabled, int);
};

void *__vmalloc_node(ulong size, ulong align, u32 gfp, int node, const void *caller);

/* The first is not used, so that no rights word names it. */
struct kd_stack kd_stacks[STACKS] __core_writes;
static u32 made;
static long free_counts[KD_STRICT] __core_writes;

_Static_assert(sizeof(kd_stacks) / 8 <= 1 << (63 - KD_WORD_STACK_SHIFT), "the word is too short");

#define for_each_stack(stack) kd_for_each(stack, kd_stacks + 1, kd_stacks + 1 + load_acquire(made))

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
	return kd_can_sleep() && !kd_is_atomic() && !(current_task()->flags & PF_MEMALLOC);
}

/* One instruction, so that neither an interrupt nor a migration can split it. */
static struct kd_stack *swap_spare(u32 index, struct kd_stack *stack)
{
	asm volatile("xchg %0, %1" : "+r"(stack), "+m"(kd_this_cpu->spares[index]) : : "memory");
	return (long)stack < 0 ? stack : NULL;
}

/* NULL if the strict level is off. */
struct kd_stack *kd_stack_take(u32 index)
{
	for (bool waits = can_wait(); kd_strict_is_on(); msleep(1)) {
		struct kd_stack *spare = swap_spare(index, NULL);
		long left;

		if (spare)
			return spare;
		left = atomic_add(free_counts[index], -1);
		if (left < held_back() + READY)
			kd_keeper_wake();
		/* The count stands for one that no other task has a claim on. */
		while (left >= (waits ? held_back() : 0))
			for_each_stack(stack)
				if (stack->index == index && READ_ONCE(stack->is_free) &&
				    __atomic_exchange_n(&stack->is_free, false, __ATOMIC_ACQUIRE))
					return stack;
		atomic_add(free_counts[index], 1);
		if (!waits)
			panic("kofferdam: no private stack is left for a caller that cannot wait\n");
	}
	return NULL;
}

static void shelve(struct kd_stack *stack)
{
	store_release(stack->is_free, true);
	atomic_add(free_counts[stack->index], 1);
}

/* It may be NULL. */
void kd_stack_give(struct kd_stack *stack)
{
	if (stack && (stack = swap_spare(stack->index, stack)))
		shelve(stack);
}

static bool is_idle(const struct kd_stack *stack)
{
	kd_for_each_possible_cpu(cpu)
		if (READ_ONCE(kd_cpu(cpu)->spares[stack->index]) == (long)stack)
			return true;
	return READ_ONCE(stack->is_free) || READ_ONCE(stack->is_ruined);
}

/* Has every entry that was under way at the call returned since? */
bool kd_stacks_are_idle(void)
{
	for_each_stack(stack)
		if (!is_idle(stack))
			return false;
	return true;
}

/* Reclaim must not wait for a file system that is waiting for a stack. */
static struct kd_stack *make(const struct kd_sgt_compartment *compartment)
{
	struct kd_stack *stack = &kd_stacks[made + 1];
	const u32 gfp = (GFP_KERNEL & ~(GFP__IO | GFP__FS)) | GFP__ZERO | GFP__NOWARN;
	void *memory = made + 1 < STACKS ? __vmalloc_node(SIZE, SIZE, gfp, NO_NODE, make) : NULL;

	if (!memory || !kd_retag((ulong)memory, SIZE, compartment->open_key)) {
		vfree(memory);
		return NULL;
	}
	stack->top = (ulong)memory + SIZE - KD_HEADROOM;
	stack->word = compartment->rights | (ulong)((ulong *)stack - (ulong *)kd_stacks)
						    << KD_WORD_STACK_SHIFT;
	stack->index = compartment->strict_index;
	stack->spare = (ulong)&kd_this_cpu->spares[stack->index];
	kd_set(made, made + 1);
	return stack;
}

/* Before the level is on: one for each CPU, so that all can enter at once. */
void kd_stacks_deal(void)
{
	kd_for_each_possible_cpu(cpu)
		kd_for_each(compartment, kd_sgt.compartments, kd_sgt.compartments_end) {
			long *spare = &kd_cpu(cpu)->spares[compartment->strict_index];

			if (kd_is_strict(compartment->rights) && *spare >= 0 && made < STACKS / 2)
				*spare = (long)make(compartment);
		}
}

/* Only before the level is on, and then only by the keeper. */
bool kd_stacks_refill(void)
{
	kd_for_each(compartment, kd_sgt.compartments, kd_sgt.compartments_end)
		while (kd_is_strict(compartment->rights) &&
		       READ_ONCE(free_counts[compartment->strict_index]) < held_back() + READY) {
			struct kd_stack *stack = make(compartment);

			if (!stack)
				return false;
			shelve(stack);
		}
	return true;
}

/* Those of an earlier apply have lost their key. */
bool kd_stacks_key(void)
{
	for_each_stack(stack) {
		u32 number = kd_rights_number(stack->word);

		if (!kd_retag(bottom(stack), SIZE, kd_sgt.compartments[number].open_key))
			return false;
	}
	return true;
}

/* No rewritten module is left. */
void kd_stacks_exit(void)
{
	for_each_stack(stack) {
		memset((void *)bottom(stack), 0, SIZE);
		vfree((void *)bottom(stack));
	}
	kd_for_each_possible_cpu(cpu)
		memset(kd_cpu(cpu)->spares, 0, sizeof(kd_cpu(cpu)->spares));
}

u32 kd_stacks_count(const struct kd_sgt_compartment *compartment)
{
	u32 count = 0;

	for_each_stack(stack)
		count += (u32)stack->word == compartment->rights;
	return count;
}

const struct kd_stack *kd_stack_at(ulong address)
{
	for_each_stack(stack)
		if (address - bottom(stack) < SIZE)
			return stack;
	return NULL;
}

/* The word must be a strict one. Its top bit is for single steps. */
const struct kd_stack *kd_stack_of(u64 word)
{
	return (void *)((ulong *)kd_stacks + (word << 1 >> (KD_WORD_STACK_SHIFT + 1)));
}

/* Only its first word is read. */
bool kd_is_activation(const struct kd_activation *candidate)
{
	const struct kd_stack *stack = candidate->stack;

	return within((ulong)stack, kd_stacks, kd_stacks + STACKS) &&
	       stack->activation == candidate;
}

bool kd_is_on_stack(const struct kd_stack *stack, ulong address, ulong size)
{
	return address - bottom(stack) <= SIZE - size;
}

/* Is this in a guard page of the stack that is in use? */
bool kd_is_off_stack(u64 word, ulong address)
{
	ulong start = bottom(kd_stack_of(word));

	return address - (start - PAGE_SIZE) < PAGE_SIZE || address - (start + SIZE) < PAGE_SIZE;
}

/*
 * The unwinder gives up when it comes to a stack for the second time. It does so after each gate,
 * so its record is cleared. The upper half of that counts, since a private stack can hold a loop.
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
