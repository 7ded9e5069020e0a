// SPDX-License-Identifier: GPL-2.0
/*
 * The ring of events. Writers may be in any context, NMIs included, so they take no lock; what
 * needs one (the kernel log, and sometimes the signal) is done from irq_work.
 */
#include "monitor.h"

#define RING_SIZE 256
/* How many of the latest events a violation is compared with. */
#define FOLD_DEPTH 8

/* A slot is whole while its event's sequence number is not 0. */
static struct slot {
	/* With the task and the access, what makes a violation a repeat of this one. */
	ulong origin, subject;
	u32 key;
	/* The task, if irq_work is to send it the signal. */
	const union task_struct *doomed;
	struct kd_event event;
} ring[RING_SIZE];

/* What irq_work needs of a slot. */
struct brief {
	ulong sequence;
	const union task_struct *doomed;
	int pid;
	bool is_notice, is_allowed;
	char line[4 * KD_TEXT_SIZE];
};

static ulong last_sequence, last_violation, violations, dropped;

static ulong last_delivered __core_writes, last_read __core_writes;
static union irq_work work __core_writes;
/* On a real-time kernel a signal takes a lock that sleeps, so this work runs in a thread. */
static ulong last_signalled __core_writes;
static union irq_work signals __core_writes;

extern char init_pid_ns[];

/* Take something from a slot, if it holds that event throughout. */
static bool read_slot(ulong sequence, void (*take)(void *, const struct slot *), void *copy)
{
	const struct slot *slot = &ring[sequence % RING_SIZE];

	if (load_acquire(slot->event.sequence) != sequence)
		return false;
	take(copy, slot);
	/* Pairs with claim(): a writer clears the number before it touches anything else. */
	barrier();
	return READ_ONCE(slot->event.sequence) == sequence;
}

/* These need the monitor's rights, and interrupts off from one to the other. */
static struct slot *claim(enum kd_access access, ulong *sequence)
{
	const union task_struct *task = current_task();
	struct slot *slot = &ring[(*sequence = atomic_add(last_sequence, 1)) % RING_SIZE];

	if (*sequence > READ_ONCE(last_read) + RING_SIZE)
		atomic_add(dropped, 1);
	WRITE_ONCE(slot->event.sequence, 0);
	barrier();
	memset(slot, 0, sizeof(*slot));
	slot->event.nanoseconds = ktime_get_real_fast_ns();
	slot->event.count = 1;
	slot->event.access = access;
	slot->event.pid = task->pid;
	memcpy(slot->event.task, task->comm, sizeof(slot->event.task) - 1);
	return slot;
}

static void publish(struct slot *slot, ulong sequence)
{
	store_release(slot->event.sequence, sequence);
	irq_work_queue(&work);
	if (KD_REAL_TIME)
		irq_work_queue(&signals);
}

/* If a violation repeats a recent event, as a loop's would, add it to that one. */
static bool fold(const struct kd_violation *violation, ulong origin)
{
	ulong last = READ_ONCE(last_sequence), now = ktime_get_real_fast_ns();

	for (ulong sequence = last; sequence && last - sequence < FOLD_DEPTH; sequence--) {
		struct slot *slot = &ring[sequence % RING_SIZE];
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
	snprintf(event->compartment, KD_NAME_SIZE, "%s",
		 kd_compartment_name(kd_rights_number(violation->rights)));
	snprintf(event->owner, KD_NAME_SIZE, "%s", violation->owner ?: kd_key_name(violation->key));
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
	struct slot *slot = claim(violation->access, &sequence);
	const struct kd_event *event = &slot->event;

	if (violation->action != KD_ALLOWED)
		WRITE_ONCE(last_violation, sequence);
	slot->origin = origin;
	slot->subject = violation->subject;
	slot->key = violation->key;
	describe(&slot->event, violation, origin);
	/*
	 * The task may hold any sleeping lock, so it runs on and dies on its way to user mode.
	 * If it had interrupts on, it holds none of the spin locks that a signal needs.
	 */
	if (event->action == KD_KILLED && !KD_REAL_TIME && violation->regs &&
	    violation->regs->flags & X86_EFLAGS_IF)
		send_sig(SIGKILL, current_task(), 1);
	else if (event->action == KD_KILLED)
		slot->doomed = current_task();
	publish(slot, sequence);
	if (event->action != KD_PANICKED)
		return;
	kofferdam_close(KD_RIGHTS_CORE);
	panic("kofferdam: %s: violation at %s, aimed at %s\n", event->compartment, event->caller,
	      event->target);
}

/* Tells an NMI from the code that it has interrupted. */
static u64 context(void)
{
	return (preempt_count() & PREEMPT_NMI) | 1;
}

/* Has the running code been called in order to report a violation? Interrupts off. */
bool kd_is_reporting(void)
{
	return kd_this_cpu->reporting == context();
}

static void report(const struct kd_violation *violation)
{
	u32 previous = kd_seize_monitor();
	u64 outer = kd_this_cpu->reporting;
	ulong origin;

	kd_this_cpu->reporting = context();
	origin = violation->caller ?: kd_isolated_caller(violation->regs) ?: kd_origin(violation->source);
	atomic_add(violations, violation->action != KD_ALLOWED);
	if (violation->hits)
		atomic_add(*violation->hits, 1);
	if (violation->action == KD_QUARANTINED)
		kd_quarantine(violation->rights);
	if (violation->action == KD_ALLOWED || !fold(violation, origin))
		record(violation, origin);
	kd_this_cpu->reporting = outer;
	kofferdam_close(previous);
}

/* Any context and any rights, with interrupts off. */
void kd_report(const struct kd_violation *violation)
{
	if (kd_is_strict(kd_this_cpu->word))
		kd_report_confined(violation);
	else
		report(violation);
}

void kd_report_notice(const char text[KD_TEXT_SIZE])
{
	u32 previous = kd_open(KD_RIGHTS_MONITOR);
	ulong flags = irq_save(), sequence;
	struct slot *slot = claim(KD_NOTICE, &sequence);

	snprintf(slot->event.target, KD_TEXT_SIZE, "%s", text);
	publish(slot, sequence);
	irq_restore(flags);
	kofferdam_close(previous);
}

static void take_brief(void *copy, const struct slot *slot)
{
	static const char accesses[][20] = {
		[KD_READ] = "read",
		[KD_WRITE] = "write",
		[KD_CALL] = "call",
		[KD_INSTRUCTION] = "privileged use",
		[KD_ARGUMENT] = "bad argument",
		[KD_RETURN] = "bad result",
		[KD_BLOCK] = "forbidden call",
		[KD_UNREADABLE] = "unreadable argument",
		[KD_ENTRY] = "entry",
		[KD_POINTER] = "handing on",
		[KD_UNREACHABLE] = "call out of view",
		[KD_STRAY_CALL] = "stray call",
		[KD_STRAY_RETURN] = "stray return",
	};
	static const char actions[][12] = { "logged",	   "blocked",  "killed",
					    "quarantined", "panicked", "allowed" };
	const struct kd_event *event = &slot->event;
	struct brief *brief = copy;

	brief->sequence = event->sequence;
	brief->doomed = slot->doomed;
	brief->pid = event->pid;
	brief->is_notice = event->access == KD_NOTICE;
	brief->is_allowed = event->action == KD_ALLOWED;
	/* The task's name is left out: its owner chooses it, and could forge a line with it. */
	if (brief->is_notice)
		snprintf(brief->line, sizeof(brief->line), "%s", event->target);
	else
		snprintf(brief->line, sizeof(brief->line), "%s: %s of %s (%s) from %s, pid %d: %s",
			 event->compartment, accesses[event->access], event->target, event->owner,
			 event->caller, event->pid, actions[event->action]);
}

static void signal(const struct brief *brief)
{
	union task_struct *task;

	if (!brief->doomed)
		return;
	__rcu_read_lock();
	task = find_task_by_pid_ns(brief->pid, init_pid_ns);
	if (task == brief->doomed)
		send_sig(SIGKILL, task, 1);
	__rcu_read_unlock();
}

static void deliver(const struct brief *brief)
{
	if (!KD_REAL_TIME)
		signal(brief);
	if (brief->is_notice)
		_printk(KERN_NOTICE "%s\n", brief->line);
	else if (brief->is_allowed)
		_printk(KERN_NOTICE "doubtful: %s\n", brief->line);
	else if (__printk_ratelimit("kofferdam"))
		_printk(KERN_ERR "%s\n", brief->line);
}

/* The first whole event from `sequence` on. A writer that is not done will queue the work. */
static bool next_slot(ulong sequence, void (*take)(void *, const struct slot *), void *copy)
{
	for (;; sequence++) {
		ulong last = READ_ONCE(last_sequence);

		if (last >= RING_SIZE && sequence <= last - RING_SIZE)
			sequence = last - RING_SIZE + 1;
		if (sequence > last)
			return false;
		if (read_slot(sequence, take, copy))
			return true;
		if (READ_ONCE(last_sequence) - sequence < RING_SIZE)
			return false;
	}
}

/* Perhaps on two CPUs at once. */
static void for_each_new(ulong *last, void (*act)(const struct brief *brief))
{
	ulong done = READ_ONCE(*last);
	struct brief brief;

	while (next_slot(done + 1, take_brief, &brief))
		if (__atomic_compare_exchange_n(last, &done, brief.sequence, false,
						__ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {
			act(&brief);
			done = brief.sequence;
		}
}

/* In an interrupt. */
static void deliver_pending(union irq_work *unused __unused)
{
	ulong outer = kd_this_cpu->reporting;

	kd_this_cpu->reporting = context();
	for_each_new(&last_delivered, deliver);
	kd_this_cpu->reporting = outer;
}

/* In a thread, which can sleep. */
static void signal_pending(union irq_work *unused __unused)
{
	kd_sleeper_enter();
	for_each_new(&last_signalled, signal);
	kd_sleeper_leave();
}

static void take_event(void *copy, const struct slot *slot)
{
	memcpy(copy, &slot->event, sizeof(slot->event));
}

bool kd_get_event(struct kd_event *event)
{
	if (!next_slot(event->sequence ?: 1, take_event, event))
		return false;
	if (event->sequence > READ_ONCE(last_read))
		WRITE_ONCE(last_read, event->sequence);
	return true;
}

/* While a violation is unread, half of the ring is kept for those. */
bool kd_events_have_room(void)
{
	ulong read = READ_ONCE(last_read);

	return READ_ONCE(last_violation) <= read || READ_ONCE(last_sequence) - read < RING_SIZE / 2;
}

void kd_events_status(struct kd_status *status)
{
	status->violations = READ_ONCE(violations);
	status->events = READ_ONCE(last_sequence);
	status->dropped = READ_ONCE(dropped);
	kd_doubtful_status(status);
	kd_opened_status(status);
}

void kd_events_init(void)
{
	init_hard_irq_work(&work, deliver_pending);
	signals.func = signal_pending;
}

void kd_events_exit(void)
{
	irq_work_sync(&work);
	irq_work_sync(&signals);
	/* The work counts as done just before its function's last instructions have run. */
	synchronize_rcu();
	/* It can also be running on a second CPU, and be preempted there. */
	if (KD_REAL_TIME)
		kd_sleepers_await();
}
