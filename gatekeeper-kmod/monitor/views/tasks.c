// SPDX-License-Identifier: GPL-2.0
/*
 * Which tasks are confined. A task joins a program when it comes to match all its selectors, and
 * then stays in it, as do its descendants, whatever they run and whichever user they become.
 */
#include "kernel/tasks.h"
#include "tables/functions.h"
#include "pks/rights.h"
#include "rules/tracing.h"
#include "views/views.h"

#define POINTER_AT(object, offset) READ_ONCE(*(const char **)((const char *)(object) + (offset)))

extern char __tracepoint_task_newtask[], __tracepoint_sched_process_exec[],
	__tracepoint_cgroup_attach_task[], commit_creds[];

int tracepoint_probe_register(void *tracepoint, void *probe, void *data);
int tracepoint_probe_unregister(void *tracepoint, void *probe, void *data);
void *get_task_exe_file(union task_struct *task);
void fput(void *file);
char *d_absolute_path(const void *path, char *buffer, int size);
int kernfs_path_from_node(const void *node, const void *root, char *buffer, ulong size);
void put_task_stack(union task_struct *task);

static union ftrace_ops user_ops __core_writes;
static u32 probes_on;
static bool watches_users;

/* FNV-1a, as in rewriter/tables/views.py. Two paths with one hash would only confine more. */
static u64 hash_of(const char *text, ulong size)
{
	u64 hash = 0xcbf29ce484222325;

	kd_for_each(byte, text, text + size)
		hash = (hash ^ (u8)*byte) * 0x100000001b3;
	return hash;
}

/* Hash the absolute path, which is the same in a chroot and after an upgrade deletes the file. */
static u64 executable_of(union task_struct *task)
{
	char buffer[KD_MAX_PATH], *file = get_task_exe_file(task), *path;

	if (!file)
		return 0;
	path = d_absolute_path(file + OFFSET__file__f_path, buffer, sizeof(buffer));
	fput(file);
	return is_error(path) ? 0 : hash_of(path, strlen(path));
}

static const char *cgroups_of(const union task_struct *task)
{
	return POINTER_AT(task, OFFSET__task_struct__cgroups);
}

/* Is the task in cgroup `wanted` of the unified hierarchy, or in one below it? Needs RCU. */
static bool is_in_cgroup(const union task_struct *task, const char *wanted)
{
	const char *cgroup = POINTER_AT(cgroups_of(task), OFFSET__css_set__dfl_cgrp);
	char path[KD_MAX_PATH + 1] = "";
	ulong size = strlen(wanted);

	/* A path that does not fit is truncated, but stays long enough to compare. */
	kernfs_path_from_node(POINTER_AT(cgroup, OFFSET__cgroup__kn), NULL, path, sizeof(path));
	return !strncmp(path, wanted, size) && (size == 1 || !path[size] || path[size] == '/');
}

/* Matches the real user ID, so a set-user-ID program still counts as its caller's. */
static bool matches(const struct kd_program *program, const union task_struct *task,
		    const char *cred)
{
	return (!program->executable ||
		program->executable == READ_ONCE(kd_view_state_of(task)->executable)) &&
	       (program->user == KD_NO_USER ||
		program->user == *(u32 *)(cred + OFFSET__cred__uid)) &&
	       (!*program->cgroup || is_in_cgroup(task, program->cgroup));
}

/*
 * Tag a task with the first program that it matches, unless it is in one. `cred` is NULL for the
 * task's present cred. The task's stack must be pinned. Any context but an NMI.
 */
static void consider(const union task_struct *task, const char *cred)
{
	ulong flags = irq_save();
	const struct kd_rules *rules = load_acquire(kd_rules);
	u32 *tag = &kd_view_state_of(task)->tag, old = READ_ONCE(*tag), new;

	__rcu_read_lock();
	cred = cred ?: POINTER_AT(task, OFFSET__task_struct__real_cred);
	while (!rules || !kd_program_tagged(rules->policy, old)) {
		new = rules && rules->audit && KD_COUNT(rules->policy, programs) ? KD_BYSTANDER : 0;
		if (rules && !(task->flags & PF_KTHREAD))
			kd_for_each(program, rules->policy->programs, rules->policy->programs_end)
				if (new <= KD_BYSTANDER && matches(program, task, cred))
					new = program->tag;
		if (__atomic_compare_exchange_n(tag, &old, new, false, __ATOMIC_SEQ_CST,
						__ATOMIC_SEQ_CST))
			break;
	}
	__rcu_read_unlock();
	irq_restore(flags);
}

/* Pin a task's stack, which is freed as soon as the task ends. put_task_stack() must follow. */
static bool hold_stack(union task_struct *task)
{
	int *count = (int *)(task->bytes + OFFSET__task_struct__stack_refcount);
	int old = READ_ONCE(*count);

	while (old && !__atomic_compare_exchange_n(count, &old, old + 1, false, __ATOMIC_ACQUIRE,
						   __ATOMIC_RELAXED))
		;
	return old;
}

/* The child is already on the task list, so this can race with kd_view_states_follow(). */
static void on_fork(void *data __unused, union task_struct *child, ulong flags __unused)
{
	const struct kd_view_state *own = kd_view_state_of(current_task());
	u32 tag = READ_ONCE(own->tag);
	u64 executable = READ_ONCE(own->executable);

	if (executable)
		WRITE_ONCE(kd_view_state_of(child)->executable, executable);
	if (tag > KD_BYSTANDER)
		WRITE_ONCE(kd_view_state_of(child)->tag, tag);
	/* The child can be cloned into another cgroup. */
	if (tag || cgroups_of(child) != cgroups_of(current_task()))
		consider(child, NULL);
}

static void on_exec(void *data __unused, union task_struct *task, int pid __unused,
		    void *loader __unused)
{
	__atomic_store_n(&kd_view_state_of(task)->executable, executable_of(task),
			 __ATOMIC_SEQ_CST);
	consider(task, NULL);
}

static void on_move(void *data __unused, void *cgroup __unused, const char *path __unused,
		    union task_struct *moved, bool with_threads)
{
	const struct list_head *threads =
		(void *)(moved->signal + OFFSET__signal_struct__thread_head);

	__rcu_read_lock();
	kd_list_for_each(task, union task_struct, threads, thread_node)
		if ((with_threads || task == moved) && hold_stack(task)) {
			consider(task, NULL);
			put_task_stack(task);
		}
	__rcu_read_unlock();
}

static void on_commit(ulong site __unused, ulong parent __unused, union ftrace_ops *own __unused,
		      struct pt_regs *regs)
{
	if (regs)
		consider(current_task(), (const char *)regs->di);
}

static const struct {
	void *tracepoint, *probe;
} probes[] = {
	{ __tracepoint_task_newtask, on_fork },
	{ __tracepoint_sched_process_exec, on_exec },
	{ __tracepoint_cgroup_attach_task, on_move },
};

static bool names_users(const struct kd_policy *policy)
{
	kd_for_each(program, policy->programs, policy->programs_end)
		if (program->user != KD_NO_USER)
			return true;
	return false;
}

static int watch_users(const struct kd_policy *policy)
{
	ulong site = (ulong)_stext + policy->nodes[kd_function_at((ulong)commit_creds)].site;
	int error;

	if (!kd_can_hook(site + BRANCH_SIZE, false))
		return -EBUSY;
	kd_ops_init(&user_ops, on_commit, NULL);
	error = ftrace_set_filter_ips(&user_ops, &site, 1, false, false)
			?: register_ftrace_function(&user_ops);
	if (error)
		ftrace_free_filter(&user_ops);
	kd_set(watches_users, !error);
	return error;
}

int kd_view_states_start(const struct kd_policy *policy, char *refusal)
{
	int error = 0;

	while (probes_on < ARRAY_SIZE(probes) &&
	       !(error = tracepoint_probe_register(probes[probes_on].tracepoint,
						   probes[probes_on].probe, NULL)))
		kd_set(probes_on, probes_on + 1);
	if (!error && !watches_users && names_users(policy))
		error = watch_users(policy);
	if (error)
		snprintf(refusal, KD_REFUSAL_SIZE,
			 "new tasks and changes of user cannot be followed (error %d)", -error);
	return error;
}

static bool review(union task_struct *task, const struct kd_search *search __unused)
{
	u64 *executable;

	if (!hold_stack(task))
		return false;
	executable = &kd_view_state_of(task)->executable;
	/* Repeat until stable, in case the task is in an exec. */
	for (u64 found; (found = executable_of(task)) != READ_ONCE(*executable);)
		__atomic_store_n(executable, found, __ATOMIC_SEQ_CST);
	consider(task, NULL);
	/* The next gatekeeper counts its epochs afresh, and would trust these frames. */
	if (!probes_on)
		WRITE_ONCE(kd_view_state_of(task)->depth, 0);
	put_task_stack(task);
	return false;
}

/* Bring every task's view state up to date with the rules in force. */
void kd_view_states_follow(void)
{
	bool is_needed = kd_rules && KD_COUNT(kd_rules->policy, programs);
	struct kd_search search;

	if (!probes_on)
		return;
	if (watches_users && !(is_needed && names_users(kd_rules->policy)))
		kd_set(watches_users, !kd_ops_unregister(&user_ops));
	while (!is_needed && probes_on) {
		kd_set(probes_on, probes_on - 1);
		tracepoint_probe_unregister(probes[probes_on].tracepoint, probes[probes_on].probe,
					    NULL);
	}
	/* Wait for tasks that were matched under the old rules, but have yet to change user. */
	synchronize_rcu_tasks();
	__rcu_read_lock();
	kd_search_tasks(&search, review);
	__rcu_read_unlock();
}

static bool is_member(union task_struct *task, const struct kd_search *search)
{
	bool found;

	if (!hold_stack(task))
		return false;
	found = READ_ONCE(kd_view_state_of(task)->tag) == search->tag;
	put_task_stack(task);
	return found;
}

bool kd_get_program(struct kd_program_state *state)
{
	const struct kd_program *program;
	struct kd_search search;

	if (!kd_rules || state->index >= KD_COUNT(kd_rules->policy, programs))
		return false;
	program = &kd_rules->policy->programs[state->index];
	search.tag = program->tag;
	__rcu_read_lock();
	kd_search_tasks(&search, is_member);
	__rcu_read_unlock();
	state->tasks = search.count;
	state->response = program->response;
	state->system_calls = 0;
	for (u32 call = 0; call < KD_SYSTEM_CALLS - 1; call++)
		state->system_calls += !!program->bitmaps[call];
	memcpy(state->name, program->name, KD_NAME_SIZE);
	return true;
}
