// SPDX-License-Identifier: GPL-2.0
/* Where are the tasks? Each of these needs kd_lock. */
#include "monitor.h"

#define DEEPEST_TRACE 256
#define TASK_INTERRUPTIBLE 0x001
#define TASK_NOLOAD 0x400

extern union task_struct init_task;
int wake_up_state(union task_struct *task, u32 state);
u32 stack_trace_save_tsk(union task_struct *task, ulong *entries, u32 size, u32 skip);

static ulong trace[DEEPEST_TRACE] __core_writes;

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
				snprintf(search->first, sizeof(search->first), "%.15s[%d]",
					 task->comm, task->pid);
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

/* All CPUs stopped. For code in which no task can go to sleep. */
void kd_find_runnable(struct kd_search *search)
{
	kd_search_tasks(search, is_preempted_at);
}

static bool has_frame_at(union task_struct *task, const struct kd_search *search)
{
	const ulong *word = trace, *end;
	int count;

	/* Only the threads that stop the CPUs are running. */
	if (task->bytes[OFFSET__task_struct__on_cpu])
		return false;
	count = stack_trace_save_tsk_reliable(task, trace, DEEPEST_TRACE);
	end = trace + count;
	/* Where the unwinder gives up, as it does in BPF code, any word of the stack may be one. */
	if (count < 0) {
		word = *(ulong **)(task->bytes + OFFSET__task_struct__thread__sp);
		end = (ulong *)(((ulong)word | (KD_THREAD_SIZE - 1)) + 1);
	}
	for (; word < end; word++)
		if (search->is_at(search, *word))
			return true;
	return false;
}

/* All CPUs stopped. It misses no task that could return to such a place. */
void kd_find_any(struct kd_search *search)
{
	kd_search_tasks(search, has_frame_at);
}

/* Frames of the module count, unless they have left it with its rights or lie inside an entry. */
static bool came_without_gate(union task_struct *task, const struct kd_search *search)
{
	bool inside = false, has_rights = false;
	u32 count = stack_trace_save_tsk(task, trace, DEEPEST_TRACE, 0);

	kd_for_each(address, trace, trace + count) {
		const struct kd_sgt_module *module = kd_module_at(*address);
		const struct kd_sgt_gate *gate = module ? kd_gate_at(module, *address) : NULL;

		if (*address == (ulong)kd_entered_return || (gate && gate->kind == KD_GATE_ENTRY))
			inside = has_rights = false;
		else if (gate)
			has_rights |= gate->kind != KD_GATE_HELPER;
		else
			inside |= module == search->module && !has_rights;
	}
	return inside;
}

/* Tasks in `module` that came in through no gate. One that is running just now is not seen. */
void kd_find_inside(struct kd_search *search)
{
	__rcu_read_lock();
	kd_search_tasks(search, came_without_gate);
	__rcu_read_unlock();
}

static bool is_in_gate(const struct kd_search *search __unused, ulong address)
{
	return within(address, kd_from_site, kd_wrapper_end) || kd_is_attached_gate(address);
}

static bool wake_if_in_gate(union task_struct *task, const struct kd_search *search)
{
	u32 count =
		task->flags & PF_KTHREAD ? stack_trace_save_tsk(task, trace, DEEPEST_TRACE, 0) : 0;

	kd_for_each(address, trace, trace + count)
		if (is_in_gate(search, *address))
			return wake_up_state(task, TASK_INTERRUPTIBLE | TASK_NOLOAD);
	return false;
}

/* An idle thread would stay in its gate. Any wait may end early, and the next has no gate. */
void kd_wake_lingering(void)
{
	__rcu_read_lock();
	kd_search_tasks(&(struct kd_search){}, wake_if_in_gate);
	__rcu_read_unlock();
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

/* Tasks that have yet to return through the gatekeeper's code. Nothing may lead there any more. */
void kd_find_lingering(struct kd_search *search)
{
	*search = (struct kd_search){ .is_at = is_in_gate };
	kd_stop_machine(find_any, search);
}

/* For a search: is this frame at a hooked call that it made before the hook was in? */
bool kd_is_unhooked(bool is_after_site, ulong address)
{
	static ulong callee __core_writes;
	bool found = is_after_site && !kd_in_monitor(callee);

	callee = address;
	return found;
}

/* Wait until no task has such a frame. False if one still has after so many looks. */
bool kd_await_none(bool (*is_at)(const struct kd_search *search, ulong address), u32 rounds)
{
	struct kd_search search = { .is_at = is_at };

	for (; rounds; rounds--) {
		kd_stop_machine(find_any, &search);
		if (!search.count)
			return true;
		msleep(100);
	}
	return false;
}
