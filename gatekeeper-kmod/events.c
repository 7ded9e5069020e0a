// SPDX-License-Identifier: GPL-2.0
/*
 * The ring of events. Writers may be in any context, NMIs included, so they take no lock; what
 * needs one (the kernel log, and sometimes the signal) is done from irq_work.
 */
#include "monitor.h"

#define RING_SIZE 128
#define FOLD_NANOSECONDS 1000000000UL

/* A slot is whole while its sequence number is not 0. */
static struct slot {
	struct kd_event event;
	/* With the task and the access, what makes a violation a repeat of this one. */
	ulong origin;
	u32 key;
	/* The task, if irq_work is to send it the signal. */
	const union task_struct *doomed;
} ring[RING_SIZE];

static ulong last_sequence;
ulong kd_violations;

static ulong last_delivered __core_writes;
static union irq_work work __core_writes;

extern char init_pid_ns[];

static bool read_slot(ulong sequence, struct slot *copy)
{
	const struct slot *slot = &ring[sequence % RING_SIZE];

	if (load_acquire(slot->event.sequence) != sequence)
		return false;
	*copy = *slot;
	/* Pairs with publish(): a writer clears the number before it touches anything else. */
	barrier();
	return READ_ONCE(slot->event.sequence) == sequence;
}

static void publish(struct slot *new)
{
	u32 previous = kd_open(KD_RIGHTS_MONITOR);
	ulong sequence = atomic_add(last_sequence, 1);
	struct slot *slot = &ring[sequence % RING_SIZE];

	WRITE_ONCE(slot->event.sequence, 0);
	barrier();
	*slot = *new;
	store_release(slot->event.sequence, sequence);
	kofferdam_close(previous);
	irq_work_queue(&work);
}

/* Count a violation. If it repeats the last event, as a loop's would, add it to that one. */
static bool fold(const struct slot *new)
{
	u32 previous = kd_open(KD_RIGHTS_MONITOR);
	ulong sequence = READ_ONCE(last_sequence);
	struct slot *last = &ring[sequence % RING_SIZE];
	bool repeats = sequence && load_acquire(last->event.sequence) == sequence &&
		       last->origin == new->origin && last->key == new->key &&
		       last->event.pid == new->event.pid &&
		       last->event.access == new->event.access &&
		       last->event.action == new->event.action &&
		       new->event.nanoseconds - last->event.nanoseconds < FOLD_NANOSECONDS;

	atomic_add(kd_violations, 1);
	if (repeats)
		atomic_add(last->event.count, 1);
	kofferdam_close(previous);
	return repeats;
}

static void start_event(struct kd_event *event, enum kd_access access)
{
	const union task_struct *task = current_task();

	event->nanoseconds = ktime_get_real_fast_ns();
	event->count = 1;
	event->access = access;
	event->pid = task->pid;
	memcpy(event->task, task->comm, sizeof(event->task) - 1);
}

static void name_address(char *text, ulong address)
{
	snprintf(text, KD_TEXT_SIZE, "%pS", (void *)address);
}

/* From the fault handler. */
void kd_report(const struct kd_violation *violation)
{
	ulong caller = kd_isolated_caller(violation->regs);
	struct slot new = { .origin = caller ?: kd_origin(violation->source),
			    .key = violation->key };
	struct kd_event *event = &new.event;

	start_event(event, violation->access);
	event->action = violation->action;
	if (fold(&new))
		return;

	event->address = violation->address;
	snprintf(event->compartment, KD_NAME_SIZE, "%s", kd_rights_name(violation->rights));
	snprintf(event->owner, KD_NAME_SIZE, "%s", kd_key_name(violation->key));
	name_address(event->source, kd_origin(violation->source) ?: caller);
	name_address(event->caller, new.origin);
	if (violation->target)
		snprintf(event->target, KD_TEXT_SIZE, "%s", violation->target);
	else
		name_address(event->target, violation->address);
	/*
	 * The task may hold any sleeping lock, so it runs on and dies on its way to user mode.
	 * If it had interrupts on, it holds none of the spin locks that a signal needs.
	 */
	if (event->action == KD_KILLED && violation->regs->flags & X86_EFLAGS_IF)
		send_sig(SIGKILL, current_task(), 1);
	else if (event->action == KD_KILLED)
		new.doomed = current_task();
	publish(&new);
}

void kd_report_notice(const char text[KD_TEXT_SIZE])
{
	struct slot new = {};

	start_event(&new.event, KD_NOTICE);
	snprintf(new.event.target, KD_TEXT_SIZE, "%s", text);
	publish(&new);
}

static void deliver(const struct slot *slot)
{
	static const char accesses[][16] = { "read", "write", "call",
					     [KD_INSTRUCTION] = "privileged use" };
	static const char actions[][8] = { "logged", "blocked", "killed" };
	const struct kd_event *event = &slot->event;

	if (slot->doomed) {
		union task_struct *task;

		__rcu_read_lock();
		task = find_task_by_pid_ns(event->pid, init_pid_ns);
		if (task == slot->doomed)
			send_sig(SIGKILL, task, 1);
		__rcu_read_unlock();
	}
	/* The task's name is left out: its owner chooses it, and could forge a line with it. */
	if (event->access == KD_NOTICE)
		_printk(KERN_NOTICE "%s\n", event->target);
	else if (__printk_ratelimit("kofferdam"))
		_printk(KERN_ERR "%s: %s of %s (%s) from %s, pid %d: %s\n", event->compartment,
			accesses[event->access], event->target, event->owner, event->caller,
			event->pid, actions[event->action]);
}

/* The first whole event from `sequence` on. A writer that is not done will queue the work. */
static bool next_slot(ulong sequence, struct slot *copy)
{
	for (;; sequence++) {
		ulong last = READ_ONCE(last_sequence);

		if (last >= RING_SIZE && sequence <= last - RING_SIZE)
			sequence = last - RING_SIZE + 1;
		if (sequence > last)
			return false;
		if (read_slot(sequence, copy))
			return true;
		if (READ_ONCE(last_sequence) - sequence < RING_SIZE)
			return false;
	}
}

/* In an interrupt, perhaps on two CPUs at once. */
static void deliver_pending(union irq_work *unused __unused)
{
	ulong delivered = READ_ONCE(last_delivered);
	struct slot slot;

	while (next_slot(delivered + 1, &slot))
		if (__atomic_compare_exchange_n(&last_delivered, &delivered, slot.event.sequence,
						false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {
			deliver(&slot);
			delivered = slot.event.sequence;
		}
}

bool kd_get_event(struct kd_event *event)
{
	struct slot slot;

	if (!next_slot(event->sequence ?: 1, &slot))
		return false;
	*event = slot.event;
	return true;
}

void kd_events_init(void)
{
	work.func = deliver_pending;
}

void kd_events_exit(void)
{
	irq_work_sync(&work);
	/* The work counts as done just before its function's last instructions have run. */
	synchronize_rcu();
}
