// SPDX-License-Identifier: GPL-2.0
/*
 * The ring of events. Writers may be in any context, NMIs included, so they take no lock; what
 * needs one (the kernel log, and sometimes the signal) is done from irq_work.
 */
#include "kernel/sleepers.h"
#include "pks/cpu.h"
#include "events/ring.h"

static struct kd_ring_slot ring[KD_RING_SIZE];

/* The copy of a slot that irq_work needs, to log the event and to send the signal. */
struct brief {
	ulong sequence;
	const union task_struct *to_kill;
	int pid;
	bool is_notice, is_allowed;
	char line[4 * KD_TEXT_SIZE];
};

static ulong last_sequence, dropped;

static ulong last_delivered __core_writes, last_read __core_writes;
static union irq_work work __core_writes;
/* On a real-time kernel a signal takes a lock that sleeps, so this work runs in a thread. */
static ulong last_signalled __core_writes;
static union irq_work signals __core_writes;

extern char init_pid_ns[];

/* The slot that holds an event, unless a later one has taken it. */
struct kd_ring_slot *kd_ring_slot(ulong sequence)
{
	return &ring[sequence % KD_RING_SIZE];
}

/* The sequence number of the last event written. kd_ring_last_read() gives the last read. */
ulong kd_ring_last(void)
{
	return READ_ONCE(last_sequence);
}

ulong kd_ring_last_read(void)
{
	return READ_ONCE(last_read);
}

/* Copy from an event's slot with `take`. False unless the slot held that event throughout. */
static bool read_slot(ulong sequence, void (*take)(void *, const struct kd_ring_slot *), void *copy)
{
	const struct kd_ring_slot *slot = &ring[sequence % KD_RING_SIZE];

	if (load_acquire(slot->event.sequence) != sequence)
		return false;
	take(copy, slot);
	/* Pairs with kd_ring_claim(), which clears the number before it writes anything else. */
	barrier();
	return READ_ONCE(slot->event.sequence) == sequence;
}

/* Start an event. Needs the monitor's rights, and interrupts off until kd_ring_publish(). */
struct kd_ring_slot *kd_ring_claim(enum kd_access access, ulong *sequence)
{
	const union task_struct *task = current_task();
	struct kd_ring_slot *slot =
		&ring[(*sequence = atomic_add(last_sequence, 1)) % KD_RING_SIZE];

	if (*sequence > READ_ONCE(last_read) + KD_RING_SIZE)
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

void kd_ring_publish(struct kd_ring_slot *slot, ulong sequence)
{
	store_release(slot->event.sequence, sequence);
	irq_work_queue(&work);
	if (KD_REAL_TIME)
		irq_work_queue(&signals);
}

/* Has the running code been called in order to report a violation? Interrupts off. */
bool kd_is_reporting(void)
{
	return kd_this_cpu->reporting == kd_reporting_context();
}

void kd_report_notice(const char text[KD_TEXT_SIZE])
{
	u32 previous = kd_open(KD_RIGHTS_MONITOR);
	ulong flags = irq_save(), sequence;
	struct kd_ring_slot *slot = kd_ring_claim(KD_NOTICE, &sequence);

	snprintf(slot->event.target, KD_TEXT_SIZE, "%s", text);
	kd_ring_publish(slot, sequence);
	irq_restore(flags);
	kofferdam_close(previous);
}

static void take_brief(void *copy, const struct kd_ring_slot *slot)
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
	brief->to_kill = slot->to_kill;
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

	if (!brief->to_kill)
		return;
	__rcu_read_lock();
	task = find_task_by_pid_ns(brief->pid, init_pid_ns);
	if (task == brief->to_kill)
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

/* Copy the first complete event from `sequence` on. An unfinished writer will queue the work. */
static bool next_slot(ulong sequence, void (*take)(void *, const struct kd_ring_slot *), void *copy)
{
	for (;; sequence++) {
		ulong last = READ_ONCE(last_sequence);

		if (last >= KD_RING_SIZE && sequence <= last - KD_RING_SIZE)
			sequence = last - KD_RING_SIZE + 1;
		if (sequence > last)
			return false;
		if (read_slot(sequence, take, copy))
			return true;
		if (READ_ONCE(last_sequence) - sequence < KD_RING_SIZE)
			return false;
	}
}

/* Call `act` once for each event after `*last`. May run on two CPUs at once. */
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

/* Log the new events. Runs in hard interrupt context. */
static void deliver_pending(union irq_work *unused __unused)
{
	ulong outer = kd_this_cpu->reporting;

	kd_this_cpu->reporting = kd_reporting_context();
	for_each_new(&last_delivered, deliver);
	kd_this_cpu->reporting = outer;
}

/* Send the new events' signals on a real-time kernel. Runs in a thread, and may sleep. */
static void signal_pending(union irq_work *unused __unused)
{
	kd_sleeper_enter();
	for_each_new(&last_signalled, signal);
	kd_sleeper_leave();
}

static void take_event(void *copy, const struct kd_ring_slot *slot)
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

void kd_events_status(struct kd_status *status)
{
	status->events = READ_ONCE(last_sequence);
	status->dropped = READ_ONCE(dropped);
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
	/* The signal work can also be running on a second CPU, and be preempted there. */
	if (KD_REAL_TIME)
		kd_sleepers_await();
}
