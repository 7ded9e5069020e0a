// SPDX-License-Identifier: GPL-2.0
/* Find tasks that entered a module without a gate, or are still in a gate. Needs kd_lock. */
#include "state/copies.h"
#include "unwind/labels.h"
#include "rules/rules.h"

#define TASK_INTERRUPTIBLE 0x001
#define TASK_NOLOAD 0x400

int wake_up_state(union task_struct *task, u32 state);
u32 stack_trace_save_tsk(union task_struct *task, ulong *entries, u32 size, u32 skip);

static ulong trace[KD_DEEPEST_TRACE] __core_writes;
/* The first task that the last exact search found in a gate. */
static char lingerer[KD_NAME_SIZE] __core_writes;

/* The module's frames count, unless they called out through a gate or lie inside an entry gate. */
static bool came_without_gate(union task_struct *task, const struct kd_search *search)
{
	bool inside = false, has_rights = false;
	u32 count = stack_trace_save_tsk(task, trace, KD_DEEPEST_TRACE, 0);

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

static bool is_in_old_code(const struct kd_search *search, ulong address)
{
	return kd_is_in_old_code(kd_copy_in_use(search->module), kd_loaded(search->module),
				 address);
}

static bool sleeps_in_old_code(union task_struct *task, const struct kd_search *search)
{
	u32 count = stack_trace_save_tsk(task, trace, KD_DEEPEST_TRACE, 0);

	kd_for_each(address, trace, trace + count)
		if (is_in_old_code(search, *address))
			return true;
	return false;
}

/*
 * Tasks in `module` that came in through no gate, or before it was redirected to its copy. One that
 * is running just now is not seen.
 */
void kd_find_inside(struct kd_search *search)
{
	kd_search_slowly(search,
			 kd_copy_in_use(search->module) ? sleeps_in_old_code : came_without_gate);
}

static bool is_in_gate(const struct kd_search *search __unused, ulong address)
{
	return within(address, kd_from_site, kd_wrapper_end) || kd_is_attached_gate(address) ||
	       kd_is_in_held_copy(address);
}

static bool wake_if_in_gate(union task_struct *task, const struct kd_search *search)
{
	u32 count = task->flags & PF_KTHREAD
			    ? stack_trace_save_tsk(task, trace, KD_DEEPEST_TRACE, 0)
			    : 0;

	kd_for_each(address, trace, trace + count)
		if (is_in_gate(search, *address))
			return wake_up_state(task, TASK_INTERRUPTIBLE | TASK_NOLOAD);
	return false;
}

/* Wake idle kernel threads that sleep in a gate. Any wait may end early; the next has no gate. */
void kd_wake_lingering(void)
{
	kd_search_slowly(&(struct kd_search){}, wake_if_in_gate);
}

/* Find tasks that have yet to return through the gatekeeper. It must be unreachable already. */
void kd_find_lingering(struct kd_search *search)
{
	*search = (struct kd_search){ .is_at = is_in_gate };
	kd_find_exactly(search);
	memcpy(lingerer, search->first, sizeof(lingerer));
}

static bool seems_to_linger(union task_struct *task, const struct kd_search *search)
{
	char name[KD_NAME_SIZE];

	if (!kd_is_running(task))
		return kd_sleeps_at(task, search);
	kd_name_task(name, task);
	return !strcmp(name, lingerer);
}

/* Like kd_find_lingering(), without stopping CPUs. A running task counts if that last named it. */
void kd_peek_lingering(struct kd_search *search)
{
	*search = (struct kd_search){ .is_at = is_in_gate };
	kd_search_slowly(search, seems_to_linger);
}
