// SPDX-License-Identifier: GPL-2.0
/*
 * The pass that apply makes over all tasks, while they run. It gives each a row in the cred shadow
 * table, and classifies the creds from before apply: one that a task or an open file holds is
 * committed, and any other may be an uncommitted cred of the task that has its address on the
 * stack.
 */
#include "kernel/tasks.h"
#include "creds/creds.h"

#define WORDS_AT_ONCE 32
/* Bounds the retries for a task that keeps changing between running and sleeping. */
#define STACK_ATTEMPTS 16

union task_state {
	MEMBER(task_struct, stack, const char *);
	MEMBER(task_struct, files, const char *);
};

#if OPTIONAL_SIZE__task_struct__thread_info__cpu
#define TASK_CPU OFFSET__task_struct__thread_info__cpu
#else
#define TASK_CPU OFFSET__task_struct__cpu
#endif

int smp_call_function_single(int cpu, void (*function)(void *), void *data, int wait);

static const union task_state *state_of(const union task_struct *task)
{
	return (void *)task;
}

/* An exiting task may free what is read here. Returns 0 for what is not mapped. */
static ulong peek(ulong address, ulong size)
{
	ulong value = 0;

	return copy_from_kernel_nofault(&value, (void *)address, size) ? 0 : value;
}

/* A dying cred's list link overlays `owner`. It lacks KD_UNCOMMITTED_EARLY, and is left alone. */
static bool replace_owner(union cred *cred, ulong old, ulong new)
{
	return !(old & KD_UNCOMMITTED_EARLY) ||
	       __atomic_compare_exchange_n(&cred->owner, &old, new, false, __ATOMIC_RELAXED,
					   __ATOMIC_RELAXED);
}

static void mark_committed(ulong address)
{
	union cred *cred = kd_adopted_cred(address);

	while (cred && !replace_owner(cred, READ_ONCE(cred->owner), 0))
		;
}

/* Make `task` the owner. If several tasks hold the cred's address, any task may fill it in. */
static void mark_held(ulong address, const union task_struct *task)
{
	union cred *cred = kd_adopted_cred(address);
	ulong own = kd_token_of(task) | KD_UNCOMMITTED_FLAGS;

	for (bool is_done = !cred; !is_done;) {
		ulong old = READ_ONCE(cred->owner);

		is_done = replace_owner(cred, old,
					old == KD_UNCOMMITTED_EARLY || old == own ? own : ~0UL);
	}
}

static void search_files(const union task_struct *task, const char *files)
{
	ulong table = peek((ulong)files + OFFSET__files_struct__fdt, sizeof(void *));
	ulong count = peek(table + OFFSET__fdtable__max_fds, SIZE__fdtable__max_fds);
	ulong slots = peek(table + OFFSET__fdtable__fd, sizeof(void *));

	for (ulong i = 0; i < count; i++) {
		ulong file = peek(slots + i * sizeof(void *), sizeof(void *));
		ulong cred = file ? peek(file + OFFSET__file__f_cred, sizeof(void *)) : 0;

		if (READ_ONCE(state_of(task)->files) != files)
			return;
		mark_committed(cred);
	}
}

/* Search from `word` to the top of the stack for addresses of adopted creds. */
static void search_stack(const union task_struct *task, ulong word)
{
	ulong words[WORDS_AT_ONCE], end = (word | (KD_THREAD_SIZE - 1)) + 1;

	for (ulong size; word < end; word += size) {
		size = end - word < sizeof(words) ? end - word : sizeof(words);
		if (copy_from_kernel_nofault(words, (void *)word, size))
			return;
		kd_for_each(each, words, words + size / sizeof(*words))
			mark_held(*each, task);
	}
}

/* Runs in an IPI, which has put the registers on the stack. Clears `*task` if it was running. */
static void search_if_running(void *data)
{
	const union task_struct **task = data;
	struct kd_held held;

	if (*task != current_task())
		return;
	held = kd_creds_enter();
	search_stack(*task, (ulong)state_of(*task)->stack);
	kd_leave(held);
	*task = NULL;
}

static void search_task(const union task_struct *task)
{
	for (u32 attempt = 0; task && attempt < STACK_ATTEMPTS; attempt++) {
		ulong switches = kd_switches_of(task);

		if (!READ_ONCE(state_of(task)->stack))
			return;
		if (kd_is_running(task)) {
			smp_call_function_single(READ_ONCE(*(u32 *)(task->bytes + TASK_CPU)),
						 search_if_running, &task, true);
			continue;
		}
		search_stack(task,
			     READ_ONCE(*(ulong *)(task->bytes + OFFSET__task_struct__thread__sp)));
		if (!kd_is_running(task) && switches == kd_switches_of(task))
			return;
	}
}

/* Needs RCU, which pins the task and its cred. Threads come one after another, and share files. */
static void enrol(const union task_struct *task, const char **last_files)
{
	const char *files = READ_ONCE(state_of(task)->files);
	ulong flags = irq_save();

	kd_shadow_record(task);
	irq_restore(flags);
	mark_committed((ulong)READ_ONCE(kd_creds_of(task)->real_cred));
	if (files && files != *last_files)
		search_files(task, files);
	*last_files = files;
	if (task != current_task())
		search_task(task);
}

/* Needs kd_lock. A task that starts meanwhile gets its row from fork. */
void kd_creds_enrol_tasks(void)
{
	u32 previous = kd_creds_open();
	const char *last_files = NULL;

	WRITE_ONCE(kd_sealed->is_enrolling, true);
	/* Wait for those that write a row without the lock, which have interrupts off. */
	kick_all_cpus_sync();
	for (int number = 1; number; kd_yield()) {
		const union task_struct *task;

		__rcu_read_lock();
		if ((task = kd_next_task(&number)))
			enrol(task, &last_files);
		__rcu_read_unlock();
	}
	WRITE_ONCE(kd_sealed->is_enrolling, false);
	kd_creds_close(previous);
}
