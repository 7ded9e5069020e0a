// SPDX-License-Identifier: GPL-2.0
/*
 * The loops that outlive a refused store, as in trap/runaway.c. Software checks need no single
 * steps for them. The monitor remembers the instruction that has hit a guard page, marks the filter
 * ahead of it, and drops its stores for as long as they continue the overflow.
 */
#include "pks/domain.h"
#include "pks/filter.h"
#include "pks/owner.h"
#include "heap/pools.h"
#include "report/violations.h"
#include "trap/runaway.h"
#include "software/software.h"

#define LOOP_BITS 6
/* A loop that has not stored for this long has ended. */
#define QUIET_NANOSECONDS 1000000000UL

u64 ktime_get_mono_fast_ns(void);

/* Hashed by instruction and task. Another CPU that overwrites a row makes it match nothing. */
static struct loop {
	ulong ip;
	const union task_struct *task;
	u32 context, rounds;
	u64 time;
	/* The guard page that an overflow has hit, or 0 for a store that is being retried. */
	ulong guard;
	/* Where its last store began and ended. */
	ulong start, end;
	bool is_upwards;
} loops[1 << LOOP_BITS] __core_writes;
/* When an overflow last stored, or 0. */
static u64 last_overflow __core_writes;

static struct loop *row_of(const struct kd_write *write)
{
	return &loops[hash_address(write->ip ^ (ulong)current_task(), LOOP_BITS)];
}

static bool is_same(const struct loop *loop, const struct kd_write *write)
{
	return loop->ip == write->ip && loop->task == current_task() &&
	       loop->context == (preempt_count() & PREEMPT_NOT_TASK) &&
	       ktime_get_mono_fast_ns() - loop->time < QUIET_NANOSECONDS;
}

/* While this holds, bits of the filter that no page needs must stay. */
bool kd_loop_is_running(void)
{
	u64 last = READ_ONCE(last_overflow);

	return last && ktime_get_mono_fast_ns() - last < QUIET_NANOSECONDS;
}

static void advance(struct loop *loop, const struct kd_write *write)
{
	ulong front = loop->is_upwards ? write->start + write->size : write->start;
	/* The next store may start a page on, and is tested by its last byte. */
	ulong first = loop->is_upwards ? front : front - KD_STRIDE;

	loop->start = write->start;
	loop->end = write->start + write->size;
	loop->time = ktime_get_mono_fast_ns();
	loop->rounds++;
	if (!loop->guard)
		return;
	WRITE_ONCE(last_overflow, loop->time);
	for (u32 page = 0; page < 3; page++)
		WRITE_ONCE(*kd_filter_byte(first + page * PAGE_SIZE), 0xff);
}

/* A write has been refused at this address, and its code may well try again or go on. */
void kd_loop_refused(const struct kd_write *write, ulong address)
{
	ulong guard = kd_is_guard_page(address) ? address & PAGE_MASK : 0;
	struct loop *loop = row_of(write);

	if (guard || !is_same(loop, write) || loop->guard || loop->start != write->start)
		*loop = (struct loop){
			.ip = write->ip,
			.task = current_task(),
			.context = preempt_count() & PREEMPT_NOT_TASK,
			.guard = guard,
			.is_upwards =
				guard && kd_owner_at(guard - PAGE_SIZE) >= KD_KEY_FIRST_COMPARTMENT,
		};
	advance(loop, write);
	if (loop->rounds > KD_MOST_RETRIES)
		kd_end_now(write->regs, kd_rights_of(write->module),
			   "a refused store is retried without end");
}

/*
 * Does this write continue an overflow? If so, the caller must drop it, unless regs->ip has changed
 * to end the task.
 */
bool kd_loop_continues(const struct kd_write *write)
{
	struct loop *loop = row_of(write);
	ulong start = write->start, half = loop->guard + PAGE_SIZE / 2;
	u32 rights = kd_rights_of(write->module);
	enum kd_action action;

	if (!loop->guard || !is_same(loop, write) ||
	    !(kd_is_near(start, loop->start) || kd_is_near(start, loop->end)) ||
	    (loop->is_upwards ? start < loop->guard : start >= loop->guard + PAGE_SIZE))
		return false;
	advance(loop, write);
	action = kd_response(load_acquire(kd_rules), kd_domain_of(write->module));
	if (loop->is_upwards == (start >= half) &&
	    kd_can_end_safely(write->regs, action == KD_KILLED))
		kd_end_now(write->regs, rights, NULL);
	else if (loop->rounds > KD_MOST_STEPS)
		kd_end_now(write->regs, rights, "an overflow does not end");
	return true;
}
