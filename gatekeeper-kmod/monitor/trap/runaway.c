// SPDX-License-Identifier: GPL-2.0
/*
 * Two kinds of loop outlive a refused store. An overflow would pass its guard page and reach memory
 * that no key protects; and code that retries a failed cmpxchg would never stop.
 *
 * The monitor "follows" such code: it single-steps it with interrupts off, and drops the overflow's
 * stores. The loop then runs to its end and releases its locks. If the code cannot be followed, or
 * does not stop, its task is killed as by an oops. All of this runs in the trap handlers.
 */
#include "pks/domain.h"
#include "pks/owner.h"
#include "pks/strict/level.h"
#include "state/loaded.h"
#include "events/ring.h"
#include "heap/pools.h"
#include "report/violations.h"
#include "trap/runaway.h"

/* Following stops after this many steps with no refused store. */
#define QUIET_STEPS 2048
#define PROGRESS_BITS 6

extern char rewind_stack_and_make_dead[];

/* The code that a CPU is following. */
static struct followed {
	/* For an overflow: its guard page, and where its last store began and ended. */
	ulong guard, start, end;
	bool is_upwards, is_killed;
	/* For a retry loop: the address of the refused store. */
	ulong retried;
	u32 retries, quiet_steps, steps;
} __attribute__((aligned(64))) * followed;

/* Where a task first wrote a guard page. Not per CPU, since the task may migrate meanwhile. */
static struct guard_progress {
	int pid;
	ulong first;
	/* How far the task has got from `first`, and in how many faults. */
	u32 distance, advances;
} progress[1 << PROGRESS_BITS] __core_writes;

int kd_runaway_init(void)
{
	return (followed = vzalloc(nr_cpu_ids * sizeof(*followed))) ? 0 : -ENOMEM;
}

void kd_runaway_exit(void)
{
	vfree(followed);
}

/* Kill the task now, with whatever locks it holds. In an interrupt the kernel panics. */
enum kd_outcome kd_end_now(struct pt_regs *regs, u32 rights, const char *why)
{
	if (why)
		kd_notice("%s: %s at %pS, so it is ended as by an oops",
			  kd_domain_name(kd_domain_with(rights)), why, (void *)regs->ip);
	regs->di = SIGKILL;
	regs->ip = (ulong)rewind_stack_and_make_dead;
	return KD_RAISE;
}

bool kd_is_ending(const struct pt_regs *regs)
{
	return regs->ip == (ulong)rewind_stack_and_make_dead;
}

/* Has this task written across half of a guard page, in at least `strides` faults? */
static bool is_halfway(ulong address, u32 strides)
{
	struct guard_progress *own = &progress[hash_address(address & PAGE_MASK, PROGRESS_BITS)];
	/* An interrupt's stores do not count against the interrupted task. */
	int pid = preempt_count() & PREEMPT_NOT_TASK ? -1 : current_task()->pid;
	u32 distance;

	if (own->pid != pid || (address ^ own->first) & PAGE_MASK)
		*own = (struct guard_progress){ .pid = pid, .first = address };
	distance = address > own->first ? address - own->first : own->first - address;
	if (distance > own->distance) {
		own->distance = distance;
		own->advances++;
	}
	return distance >= PAGE_SIZE / 2 && own->advances >= strides;
}

/* Is the task to die anyway, and free of spin locks? */
bool kd_can_end_safely(const struct pt_regs *regs, bool is_killed)
{
#if KD_REAL_TIME
	/* With PREEMPT_RT, a held spin lock shows as an RCU read lock. */
	if (current_task()->rcu_read_lock_nesting)
		return false;
#endif
	return is_killed && regs->flags & X86_EFLAGS_IF &&
	       !(preempt_count() & ~PREEMPT_NEED_RESCHED);
}

/* A strict compartment cannot write the general heap, and an NMI may interrupt following. */
static bool can_follow(u64 cur_domain)
{
	return kd_is_compartment(cur_domain) && !kd_is_strict(cur_domain) &&
	       !(preempt_count() & PREEMPT_NMI);
}

static struct followed *begin_following(u64 cur_domain)
{
	struct followed *own = &followed[cpu_number()];

	if (!(cur_domain & KD_FOLLOWING))
		*own = (struct followed){};
	own->quiet_steps = 0;
	return own;
}

static enum kd_outcome after_overflow(struct pt_regs *regs, const struct kd_violation *violation,
				      u64 cur_domain)
{
	ulong address = violation->address, guard = address & PAGE_MASK;
	struct followed *own;
	struct kd_peek peek;
	bool is_killed = violation->action == KD_KILLED;

	if (kd_can_end_safely(regs, is_killed)) {
		if (is_halfway(address, 1))
			return kd_end_now(regs, cur_domain, NULL);
	} else if (!kd_is_strict(cur_domain) && is_halfway(address, 2)) {
		/* Following drops stores before they fault, so this code was not followed. */
		return kd_end_now(regs, cur_domain, "an overflow cannot be single-stepped");
	}
	if (!can_follow(cur_domain))
		return KD_RESUME;
	own = begin_following(cur_domain);
	peek = kd_access_peek(violation->regs);
	own->guard = guard;
	own->is_killed = is_killed;
	own->is_upwards = kd_owner_at(guard - PAGE_SIZE) >= KD_KEY_FIRST_COMPARTMENT;
	own->start = address;
	own->end = peek.store ? peek.store_end : address;
	return KD_FOLLOW;
}

/*
 * Decide how code resumes after a dropped store. `regs` are past the store, and violation->regs are
 * as they were at the fault.
 */
enum kd_outcome kd_after_refusal(struct pt_regs *regs, const struct kd_violation *violation,
				 u64 cur_domain, bool may_be_retried)
{
	struct followed *own;

	if (kd_is_guard_page(violation->address))
		return after_overflow(regs, violation, cur_domain);
	if (!may_be_retried || kd_is_strict(cur_domain) || preempt_count() & PREEMPT_NMI)
		return KD_RESUME;
	own = begin_following(cur_domain);
	own->retries = own->retried == violation->address ? own->retries + 1 : 0;
	own->retried = violation->address;
	if (own->retries == KD_MOST_RETRIES)
		return kd_end_now(regs, cur_domain, "a refused store is retried without end");
	return KD_FOLLOW;
}

static bool continues_overflow(const struct followed *own, ulong store)
{
	bool is_past = own->is_upwards ? store >= own->guard : store < own->guard + PAGE_SIZE;

	return own->guard && store && is_past &&
	       (kd_is_near(store, own->start) || kd_is_near(store, own->end));
}

static bool is_half_across(const struct followed *own, ulong store)
{
	return own->is_upwards == (store >= own->guard + PAGE_SIZE / 2);
}

/* Code that lowers rights stores the current domain first, and a step would apply it too early. */
static bool must_run_freely(ulong ip, u64 cur_domain)
{
	return in_entry_text(ip) ||
	       (!kd_is_compartment(cur_domain) && (kd_in_monitor(ip) || kd_module_at(ip)));
}

/* Look at the next instruction of followed code. KD_FOLLOW means that it is to be stepped. */
enum kd_outcome kd_follow(struct pt_regs *regs, u64 cur_domain)
{
	struct followed *own = &followed[cpu_number()];

	while (own->steps++ < KD_MOST_STEPS) {
		struct kd_peek peek = kd_access_peek(regs);

		if (!peek.can_be_stepped || must_run_freely(regs->ip, cur_domain) ||
		    own->quiet_steps++ == QUIET_STEPS)
			return KD_RESUME;
		if (!continues_overflow(own, peek.store))
			return KD_FOLLOW;
		if (is_half_across(own, peek.store) && kd_can_end_safely(regs, own->is_killed))
			return kd_end_now(regs, cur_domain, NULL);
		own->start = peek.store;
		own->end = peek.store_end;
		own->quiet_steps = 0;
		kd_access_drop(regs, KD_WRITE);
	}
	return kd_end_now(regs, cur_domain, "an overflow does not end");
}
