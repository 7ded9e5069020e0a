// SPDX-License-Identifier: GPL-2.0
/*
 * The cred shadow table records which cred each task was last given, and each system call begins by
 * comparing the task's pointers with it. The pointers themselves cannot be sealed, since they lie
 * among the task's busiest data.
 */
#include "kernel/wakers.h"
#include "pks/pages.h"
#include "report/violations.h"
#include "creds/creds.h"

#define LEAST_ROWS 4096UL
/* Twice the number of process IDs that there can be. */
#define MOST_ROWS (8UL << 20)
/* The fewest pages that a task takes, with its stack. */
#define TASK_PAGES 6
/* Probes per table. The refill thread adds a table when a task needs over half of the last's. */
#define PROBES 32
/* Rows between probes. Tasks lie close together, so the next probe goes far away. */
#define STRIDE 0x9e3779b1UL
#define ENOSYS 38

extern int max_threads;
extern const ulong _totalram_pages;
extern char do_syscall_64[];
void ct_irq_enter(void);
void ct_irq_exit(void);

/* entry.S reads these with interrupts off. They start as one row, which matches no task. */
static const struct kd_row nobody;
const struct kd_row *kd_shadow = &nobody;
ulong kd_shadow_mask;

/* Sleeps. A table that could not be keyed is not used, and is keyed at the next attempt. */
static bool add_table(ulong bytes)
{
	struct kd_shadow_table *table = &kd_sealed->shadow[kd_sealed->shadow_tables];
	u32 previous = kd_creds_open();
	bool is_added = (table->rows = table->rows ?: vzalloc(bytes)) &&
			kd_retag((ulong)table->rows, bytes, KD_KEY_SEALED);

	if (is_added) {
		table->mask = bytes - sizeof(struct kd_row);
		store_release(kd_sealed->shadow_tables, kd_sealed->shadow_tables + 1);
	}
	WRITE_ONCE(kd_sealed->shadow_is_crowded, false);
	kd_creds_close(previous);
	return is_added;
}

/* System calls are fastest for tasks in the first table, so size it to hold all tasks as a rule. */
bool kd_shadow_start(void)
{
	ulong rows = LEAST_ROWS;

	while (rows < MOST_ROWS && rows < 2UL * max_threads && rows < _totalram_pages / TASK_PAGES)
		rows *= 2;
	if (!add_table(rows * sizeof(struct kd_row)))
		return false;
	kd_set(kd_shadow, kd_sealed->shadow->rows);
	kick_all_cpus_sync();
	kd_set(kd_shadow_mask, kd_sealed->shadow->mask);
	return true;
}

/* Runs in the refill thread. */
void kd_shadow_work(void)
{
	u32 count = kd_sealed->shadow_tables;

	if (READ_ONCE(kd_sealed->shadow_is_crowded) && count < KD_SHADOW_TABLES)
		add_table(2 * (kd_sealed->shadow[count - 1].mask + sizeof(struct kd_row)));
}

void kd_shadow_stop(void)
{
	kd_set(kd_shadow_mask, 0);
	kick_all_cpus_sync();
	kd_set(kd_shadow, &nobody);
	kick_all_cpus_sync();
}

void kd_shadow_dissolve(void)
{
	kd_for_each(table, kd_sealed->shadow, kd_sealed->shadow + KD_SHADOW_TABLES)
		vfree(table->rows);
}

static struct kd_row *probe(const union task_struct *task, ulong attempt)
{
	const struct kd_shadow_table *table = &kd_sealed->shadow[attempt / PROBES];
	ulong offset = ((ulong)task >> KD_SHADOW_SHIFT) + attempt * STRIDE * sizeof(struct kd_row);

	return (void *)table->rows + (offset & table->mask);
}

static ulong all_probes(void)
{
	return load_acquire(kd_sealed->shadow_tables) * PROBES;
}

/* A task's row, or NULL. Interrupts off. */
struct kd_row *kd_row_of(const union task_struct *task)
{
	for (ulong attempt = 0, end = all_probes(); attempt < end; attempt++)
		if (READ_ONCE(probe(task, attempt)->task) == task)
			return probe(task, attempt);
	return NULL;
}

/*
 * Add a row for a task that has none, with its present cred. If there is no room, the task tries
 * again at each of its system calls. Interrupts off, with the sealed key open.
 */
void kd_row_add(const union task_struct *task)
{
	ulong attempt = 0, end = all_probes();

	for (; attempt < end; attempt++) {
		struct kd_row *row = probe(task, attempt);
		const union task_struct *found = NULL;

		if (__atomic_compare_exchange_n(&row->task, &found, task, false, __ATOMIC_RELAXED,
						__ATOMIC_RELAXED) ||
		    found == task) {
			row->cred = kd_creds_of(task)->real_cred;
			break;
		}
	}
	if (attempt >= end - PROBES / 2 && !READ_ONCE(kd_sealed->shadow_is_crowded)) {
		WRITE_ONCE(kd_sealed->shadow_is_crowded, true);
		kd_refill_wake();
	}
}

/* Record a task's present cred. Called by the task or by apply: interrupts off, sealed key open. */
void kd_shadow_record(const union task_struct *task)
{
	bool is_contested = READ_ONCE(kd_sealed->is_enrolling);
	struct kd_row *row;

	if (is_contested)
		kd_spin_lock(&kd_sealed->enrolment_locked);
	if ((row = kd_row_of(task)))
		row->cred = READ_ONCE(kd_creds_of(task)->real_cred);
	else
		kd_row_add(task);
	if (is_contested)
		store_release(kd_sealed->enrolment_locked, false);
}

/*
 * If the current task's cred pointers differ from its row, report that and restore them. Inside a
 * system call, override_creds() may have changed `cred`: pass `may_override`. Interrupts off.
 */
bool kd_shadow_refuses(struct kd_row *row, bool may_override)
{
	union task_creds *task = kd_creds_of(current_task());
	const struct kd_rules *rules = load_acquire(kd_rules);
	bool audit = kd_is_auditing(rules), is_real = may_override || task->cred == row->cred;
	struct kd_held held;

	if ((is_real && task->real_cred == row->cred) || !READ_ONCE(kd_creds_sealed))
		return false;
	kd_report(&(struct kd_violation){
		.domain = KD_CORE_DOMAIN,
		.owner_name = KD_CREDS_OWNER,
		.source = (ulong)do_syscall_64,
		.address = (ulong)(is_real ? &task->real_cred : &task->cred),
		.target = is_real ? "task_struct.real_cred" : "task_struct.cred",
		.access = KD_WRITE,
		.action = audit ? KD_LOGGED : kd_response(rules, KD_CORE_DOMAIN),
	});
	if (audit) {
		held = kd_creds_enter();
		row->cred = task->real_cred;
		kd_leave(held);
		return false;
	}
	/* The task's references are still held on the recorded cred. */
	store_release(task->real_cred, row->cred);
	if (!may_override)
		store_release(task->cred, row->cred);
	return true;
}

/*
 * The slow path of entry.S: the first probe missed the task, or its cred differs. Returns whether
 * to skip the system call. Runs with interrupts off, before the kernel's own entry work.
 */
bool kd_system_call_is_refused(void)
{
	const union task_struct *task = current_task();
	struct kd_row *row;
	bool is_refused;

	if (!READ_ONCE(kd_creds_sealed))
		return false;
	/* The task was being forked during apply, or while the table was full. */
	if (!(row = kd_row_of(task))) {
		struct kd_held held = kd_creds_enter();

		kd_row_add(task);
		kd_leave(held);
		return false;
	}
	if (kd_creds_of(task)->cred == row->cred && kd_creds_of(task)->real_cred == row->cred)
		return false;
	ct_irq_enter();
	is_refused = kd_shadow_refuses(row, false);
	ct_irq_exit();
	if (is_refused) {
		kd_user_regs()->orig_ax = -1;
		kd_user_regs()->ax = -ENOSYS;
	}
	return is_refused;
}
