// SPDX-License-Identifier: GPL-2.0
/* Turn a violation into an event, and respond to it. Any context, NMIs included. */
#include "pks/cpu.h"
#include "pks/owner.h"
#include "pks/strict/level.h"
#include "state/loaded.h"
#include "events/ring.h"
#include "text/patches.h"
#include "unwind/walk.h"
#include "heap/heap.h"
#include "report/violations.h"

/* How many of the latest events a violation is compared with. */
#define FOLD_DEPTH 8

static ulong last_violation, violations;

/* If a violation repeats a recent event, as a loop's would, add it to that one. */
static bool fold(const struct kd_violation *violation, ulong origin)
{
	ulong last = kd_ring_last(), now = ktime_get_real_fast_ns();

	for (ulong sequence = last; sequence && last - sequence < FOLD_DEPTH; sequence--) {
		struct kd_ring_slot *slot = kd_ring_slot(sequence);
		struct kd_event *event = &slot->event;

		if (load_acquire(event->sequence) == sequence && slot->origin == origin &&
		    slot->subject == violation->subject && slot->key == violation->key &&
		    event->line == (violation->test ? violation->test->line : 0) &&
		    event->pid == current_task()->pid && event->access == violation->access &&
		    event->action == violation->action &&
		    now - event->nanoseconds < KD_FOLD_NANOSECONDS) {
			atomic_add(event->count, 1);
			return true;
		}
	}
	return false;
}

static void name_address(char *text, ulong address)
{
	snprintf(text, KD_TEXT_SIZE, "%pS", (void *)address);
}

struct trace {
	char *text;
	ulong size;
};

/* Frames that do not fit are left out whole, and so are the monitor's own at the top. */
static bool add_frame(void *cookie, ulong address)
{
	struct trace *trace = cookie;
	ulong room = KD_STACK_SIZE - trace->size, size;

	address = kd_origin(address);
	if (!trace->size && kd_in_monitor(address) && !kd_module_at(address))
		return true;
	size = snprintf(trace->text + trace->size, room, "%pS\n", (void *)address);
	if (size >= room)
		trace->text[trace->size] = 0;
	trace->size += size;
	return size < room;
}

static void describe(struct kd_event *event, const struct kd_violation *violation, ulong origin)
{
	event->action = violation->action;
	event->address = violation->address;
	snprintf(event->compartment, KD_NAME_SIZE, "%s", kd_domain_name(violation->domain));
	snprintf(event->owner, KD_NAME_SIZE, "%s",
		 violation->owner_name ?: kd_key_name(violation->key));
	name_address(event->source, kd_origin(violation->source) ?: origin);
	name_address(event->caller, origin);
	if (violation->target_module && *violation->target_module)
		snprintf(event->target, KD_TEXT_SIZE, "%s [%s]", violation->target,
			 violation->target_module);
	else if (violation->target)
		snprintf(event->target, KD_TEXT_SIZE, "%s", violation->target);
	else if (violation->place && *violation->place)
		snprintf(event->target, KD_TEXT_SIZE, "%s", violation->place);
	else if (!kd_name_object(event->target, violation->address))
		name_address(event->target, violation->address);
	if (violation->callee)
		snprintf(event->subject, KD_NAME_SIZE, "%s", violation->callee);
	if (violation->test) {
		event->line = violation->test->line;
		memcpy(event->subject, violation->test->subject, KD_NAME_SIZE);
	}
	arch_stack_walk(add_frame, &(struct trace){ event->stack, 0 }, current_task(),
			violation->regs);
}

static void record(const struct kd_violation *violation, ulong origin)
{
	ulong sequence;
	struct kd_ring_slot *slot = kd_ring_claim(violation->access, &sequence);
	const struct kd_event *event = &slot->event;

	if (violation->action != KD_ALLOWED)
		WRITE_ONCE(last_violation, sequence);
	slot->origin = origin;
	slot->subject = violation->subject;
	slot->key = violation->key;
	describe(&slot->event, violation, origin);
	/*
	 * The task may hold any sleeping lock, so it runs on and dies on its way to user mode. If
	 * it had interrupts on, it holds none of the spin locks that a signal needs.
	 */
	if (event->action == KD_KILLED && !KD_REAL_TIME && violation->regs &&
	    violation->regs->flags & X86_EFLAGS_IF)
		send_sig(SIGKILL, current_task(), 1);
	else if (event->action == KD_KILLED)
		slot->to_kill = current_task();
	kd_ring_publish(slot, sequence);
	if (event->action != KD_PANICKED)
		return;
	kofferdam_close(KD_RIGHTS_CORE);
	panic("kofferdam: %s: violation at %s, aimed at %s\n", event->compartment, event->caller,
	      event->target);
}

static void report(const struct kd_violation *violation)
{
	u32 previous = kd_seize_monitor();
	u64 outer = kd_this_cpu->reporting;
	ulong origin;

	kd_this_cpu->reporting = kd_reporting_context();
	origin = violation->caller ?: kd_isolated_caller(violation->regs) ?: kd_origin(violation->source);
	atomic_add(violations, violation->action != KD_ALLOWED);
	if (violation->hits)
		atomic_add(*violation->hits, 1);
	if (violation->action == KD_QUARANTINED)
		kd_quarantine(violation->domain);
	if (violation->action == KD_ALLOWED || !fold(violation, origin))
		record(violation, origin);
	kd_this_cpu->reporting = outer;
	kofferdam_close(previous);
}

/* Any context and any rights, with interrupts off. */
void kd_report(const struct kd_violation *violation)
{
	if (kd_is_strict(kd_this_cpu->cur_domain))
		kd_report_confined(violation);
	else
		report(violation);
}

/* May a doubtful access be reported? While a violation is unread, half the ring is reserved. */
bool kd_events_have_room(void)
{
	ulong read = kd_ring_last_read();

	return READ_ONCE(last_violation) <= read || kd_ring_last() - read < KD_RING_SIZE / 2;
}

void kd_violations_status(struct kd_status *status)
{
	status->violations = READ_ONCE(violations);
}
