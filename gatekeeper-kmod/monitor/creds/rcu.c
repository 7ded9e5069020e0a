// SPDX-License-Identifier: GPL-2.0
/*
 * Dead creds wait for a grace period. RCU would link its queue through them, and fault on each, so
 * every CPU gathers its own in small batches, and gives RCU one callback for a batch.
 */
#include "creds/creds.h"

#define BATCH 32
/* A batch exceeds BATCH only if no head could be allocated. Creds beyond this limit wait again. */
#define MOST_IN_A_CALLBACK 1024

struct kd_cred_batch {
	char head[SIZE__callback_head];
	struct kd_cred_list creds;
	u32 cpu;
} __attribute__((aligned(64)));

void *kmemdup(const void *from, ulong size, u32 gfp);
void call_rcu(void *head, void (*function)(void *head));
void put_cred_rcu(void *head);

bool kd_cred_batches_start(struct kd_sealed *sealed)
{
	if (!(sealed->own_batches = vzalloc(nr_cpu_ids * sizeof(struct kd_cred_batch))))
		return false;
	for (u32 cpu = 0; cpu < nr_cpu_ids; cpu++)
		sealed->own_batches[cpu].cpu = cpu;
	return true;
}

/* Needs the CPU's lock. Returns false if there is nothing to take. */
static bool take_dying(struct kd_cred_cpu *cpu, struct kd_cred_batch *batch)
{
	batch->creds = cpu->dying;
	cpu->dying = (struct kd_cred_list){};
	return batch->creds.first;
}

/* Free a drained batch, or refill the CPU's own. Returns true if refilled. Needs the sealed key. */
static bool finish(struct kd_cred_batch *batch)
{
	u32 number = batch->cpu % nr_cpu_ids;
	struct kd_cred_cpu *cpu = kd_cred_cpu(number);
	bool is_own = batch == &kd_sealed->own_batches[number], is_filled = false;
	ulong flags;

	if (!is_own)
		kfree(batch);
	flags = irq_save();
	kd_spin_lock(&cpu->locked);
	if (is_own)
		is_filled = cpu->own_batch_is_queued = take_dying(cpu, batch);
	else
		cpu->batches--;
	store_release(cpu->locked, false);
	irq_restore(flags);
	return is_filled;
}

/* RCU's callback. */
static void drain(void *head)
{
	struct kd_cred_batch *batch = head;
	u32 previous = kd_creds_open();

	for (u32 i = 0; i < MOST_IN_A_CALLBACK && batch->creds.first; i++)
		put_cred_rcu(&kd_cred_pop(&batch->creds)->link);
	if (batch->creds.first || finish(batch))
		call_rcu(batch, drain);
	kd_creds_close(previous);
}

/* The caller has counted this batch in `batches`, which keeps the sealed state from being freed. */
static __attribute__((noinline)) void queue_from_heap(u32 number)
{
	struct kd_cred_cpu *cpu = kd_cred_cpu(number);
	u32 previous = kd_creds_open();
	struct kd_cred_batch *batch =
		kmemdup(&kd_sealed->own_batches[number], sizeof(*batch), GFP__NOWARN);
	ulong flags = irq_save();

	kd_spin_lock(&cpu->locked);
	if (batch)
		take_dying(cpu, batch);
	else
		cpu->batches--;
	store_release(cpu->locked, false);
	irq_restore(flags);
	if (batch)
		call_rcu(batch, drain);
	kd_creds_close(previous);
}

/* The slab allocator cannot be called everywhere that call_rcu() can. */
static bool may_allocate(ulong flags)
{
	return flags & X86_EFLAGS_IF && !(KD_REAL_TIME && preempt_count() & ~PREEMPT_NEED_RESCHED);
}

/* In place of call_rcu(). Any context but an NMI. */
void kd_hook_retire_cred(char *head, void (*function)(void *head))
{
	struct kd_held held = kd_creds_enter();
	struct kd_cred_batch *own = NULL;
	u32 number = cpu_number();
	struct kd_cred_cpu *cpu;
	bool is_full = false;

	if (!READ_ONCE(kd_creds_on) || function != put_cred_rcu) {
		kd_leave(held);
		return call_rcu(head, function);
	}
	cpu = kd_cred_cpu(number);
	kd_spin_lock(&cpu->locked);
	kd_cred_push(&cpu->dying, (void *)head - OFFSET__cred__rcu);
	if (!cpu->own_batch_is_queued)
		cpu->own_batch_is_queued = take_dying(cpu, own = &kd_sealed->own_batches[number]);
	else if ((is_full = cpu->dying.count >= BATCH && may_allocate(held.flags)))
		cpu->batches++;
	store_release(cpu->locked, false);
	/* The sealed key stays open while the next batch's head is allocated. */
	irq_restore(held.flags);
	if (is_full)
		queue_from_heap(number);
	if (held.rights)
		kofferdam_close(held.rights);
	if (own)
		call_rcu(own, drain);
}

/* Wait for all batches to drain. No more creds are being added. */
void kd_cred_batches_dissolve(void)
{
	for (u32 cpu = 0; cpu < nr_cpu_ids; cpu++)
		while (load_acquire(kd_cred_cpu(cpu)->own_batch_is_queued) ||
		       load_acquire(kd_cred_cpu(cpu)->batches))
			msleep(10);
	vfree(kd_sealed->own_batches);
}
