// SPDX-License-Identifier: GPL-2.0
/* Find the tasks that have a frame in given code. Every function here needs kd_lock. */
#include "memory.h"
#include "kernel/modules.h"
#include "kernel/tasks.h"

extern union task_struct init_task;

union counted_task {
	MEMBER(task_struct, start_time, u64);
	MEMBER(task_struct, nvcsw, ulong);
	MEMBER(task_struct, nivcsw, ulong);
};

/* A task, and its count of context switches when its stack was found to have no match. */
struct clear_task {
	const union task_struct *task;
	u64 start_time;
	ulong switches;
};

extern char init_pid_ns[];
extern int nr_threads;
void *find_ge_pid(int number, void *namespace);
int pid_nr_ns(void *pid, void *namespace);
union task_struct *pid_task(void *pid, u32 type);

char kd_awaited_task[KD_NAME_SIZE] __core_writes;
static ulong trace[KD_DEEPEST_TRACE] __core_writes;
/* Hashed by PID; the last task wins a row. Exists from kd_survey_begin() to kd_survey_end(). */
static struct clear_task *clear_tasks __core_writes;
static u32 clear_bits __core_writes;
void kd_name_task(char name[KD_NAME_SIZE], const union task_struct *task)
{
	snprintf(name, KD_NAME_SIZE, "%.15s[%d]", task->comm, task->pid);
}

/* Needs RCU, or all CPUs stopped. */
void kd_search_tasks(struct kd_search *search,
		     bool (*matches)(union task_struct *task, const struct kd_search *search))
{
	search->count = 0;
	kd_list_for_each(leader, union task_struct, &init_task.tasks, tasks) {
		const struct list_head *threads =
			(void *)(leader->signal + OFFSET__signal_struct__thread_head);

		kd_list_for_each(task, union task_struct, threads, thread_node)
			if (matches(task, search) && !search->count++)
				kd_name_task(search->first, task);
	}
}

struct look {
	const struct kd_search *search;
	bool found;
};

static bool look_at(void *cookie, ulong address)
{
	struct look *look = cookie;

	look->found = look->search->is_at(look->search, address);
	return !look->found;
}

static bool is_preempted_at(union task_struct *task, const struct kd_search *search)
{
	struct look look = { search, false };

	if (task->bytes[OFFSET__task_struct__on_rq])
		arch_stack_walk(look_at, &look, task, NULL);
	return look.found;
}

/* Search only runnable tasks, for code in which none can sleep. Needs all CPUs stopped. */
void kd_find_runnable(struct kd_search *search)
{
	kd_search_tasks(search, is_preempted_at);
}

bool kd_is_running(const union task_struct *task)
{
	return load_acquire(task->bytes[OFFSET__task_struct__on_cpu]);
}

/* A task's count of context switches. */
ulong kd_switches_of(const union task_struct *task)
{
	const union counted_task *counted = (const void *)task;

	return load_acquire(counted->nvcsw) + load_acquire(counted->nivcsw);
}

/* Where the unwinder gives up, as it does in BPF code, any word of the stack may be a frame. */
static bool has_word_at(const union task_struct *task, const struct kd_search *search)
{
	const ulong *word = READ_ONCE(*(ulong **)(task->bytes + OFFSET__task_struct__thread__sp));
	const ulong *end = (ulong *)(((ulong)word | (KD_THREAD_SIZE - 1)) + 1);

	/* The task may end meanwhile, and its stack be unmapped. */
	for (ulong value; word < end && !copy_from_kernel_nofault(&value, word, sizeof(value));
	     word++)
		if (search->is_at(search, value))
			return true;
	return false;
}

/* Has a task that is off its CPU a matching frame? Valid only if it does not run meanwhile. */
static bool has_frame_at(union task_struct *task, const struct kd_search *search)
{
	int count = stack_trace_save_tsk_reliable(task, trace, KD_DEEPEST_TRACE);

	if (count < 0)
		return has_word_at(task, search);
	kd_for_each(address, trace, trace + count)
		if (search->is_at(search, *address))
			return true;
	return false;
}

static struct clear_task as_of_now(const union task_struct *task)
{
	const union counted_task *counted = (const void *)task;

	return (struct clear_task){ task, counted->start_time, kd_switches_of(task) };
}

/* The scheduler counts a switch before it marks the task as off its CPU. */
static bool has_not_run(const union task_struct *task, const struct clear_task *since)
{
	struct clear_task now;

	if (kd_is_running(task))
		return false;
	now = as_of_now(task);
	return !memcmp(&now, since, sizeof(now));
}

static struct clear_task *row_of(const union task_struct *task)
{
	return &clear_tasks[hash_address(task->pid, clear_bits)];
}

/*
 * The task with the lowest PID from `*next` on, or NULL if that PID has no task. Advances `*next`
 * past the PID, or sets it to 0 at the end. Needs RCU.
 */
union task_struct *kd_next_task(int *next)
{
	void *pid = find_ge_pid(*next, init_pid_ns);

	*next = pid ? pid_nr_ns(pid, init_pid_ns) + 1 : 0;
	return pid ? pid_task(pid, ENUM__pid_type__PIDTYPE_PID) : NULL;
}

/* Like kd_search_tasks(), but it yields between tasks, and misses those that start meanwhile. */
void kd_search_slowly(struct kd_search *search,
		      bool (*matches)(union task_struct *task, const struct kd_search *search))
{
	search->count = 0;
	for (int next = 1; next; kd_yield()) {
		union task_struct *task;

		__rcu_read_lock();
		task = kd_next_task(&next);
		if (task && matches(task, search) && !search->count++)
			kd_name_task(search->first, task);
		__rcu_read_unlock();
	}
}

bool kd_sleeps_at(union task_struct *task, const struct kd_search *search)
{
	struct clear_task before = as_of_now(task);

	if (kd_is_running(task))
		return false;
	if (has_frame_at(task, search))
		return has_not_run(task, &before);
	if (clear_tasks)
		*row_of(task) = before;
	return false;
}

/*
 * Unwind the tasks that are off their CPUs, without stopping any CPU. If no task matches,
 * kd_find_any() for the same search need only unwind those that have run since; or all, if there
 * was no memory to record them.
 */
void kd_survey_begin(struct kd_search *search)
{
	clear_bits = 34 - __builtin_clz(READ_ONCE(nr_threads));
	clear_tasks = vzalloc(sizeof(*clear_tasks) << clear_bits);
	kd_search_slowly(search, kd_sleeps_at);
}

void kd_survey_end(void)
{
	vfree(clear_tasks);
	clear_tasks = NULL;
}

/* Under stop_machine() only the stopper threads are running, so running tasks are skipped. */
static bool is_stopped_at(union task_struct *task, const struct kd_search *search)
{
	return !kd_is_running(task) && !(clear_tasks && has_not_run(task, row_of(task))) &&
	       has_frame_at(task, search);
}

/* Find every task that could return to a matching address. Needs all CPUs stopped. */
void kd_find_any(struct kd_search *search)
{
	kd_search_tasks(search, is_stopped_at);
}

int kd_stop_machine(int (*function)(void *), void *data)
{
	int result;

	cpus_read_lock();
	result = stop_machine_cpuslocked(function, data, NULL);
	cpus_read_unlock();
	return result;
}

static int find_any(void *search)
{
	kd_find_any(search);
	return 0;
}

/* An exact search, which stops the CPUs only to confirm that no task matches. */
void kd_find_exactly(struct kd_search *search)
{
	kd_survey_begin(search);
	if (!search->count)
		kd_stop_machine(find_any, search);
	kd_survey_end();
}

/* For an is_at callback: is this frame in a call that its site made before it was hooked? */
bool kd_is_unhooked(bool is_after_site, ulong address)
{
	static ulong callee __core_writes;
	bool found = is_after_site && !kd_in_monitor(callee);

	callee = address;
	return found;
}

/* Wait until no task has a frame that matches. False if one still has after `rounds` searches. */
bool kd_await_none(bool (*is_at)(const struct kd_search *search, ulong address), u32 rounds)
{
	struct kd_search search = { .is_at = is_at };

	for (; rounds; rounds--) {
		kd_find_exactly(&search);
		if (!search.count)
			return true;
		msleep(100);
	}
	memcpy(kd_awaited_task, search.first, sizeof(kd_awaited_task));
	return false;
}
