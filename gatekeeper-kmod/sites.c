// SPDX-License-Identifier: GPL-2.0
/* Patch code that may be running, and switch PKS, on all CPUs at once; and undo both. */
#include "monitor.h"

#define NMI_VECTOR 2
#define ATTEMPTS 50
#define PAUSE_MILLISECONDS 20

struct idt_gate {
	u16 low, segment, bits, middle;
	u32 high, reserved;
};

enum change {
	SWITCH_ON,
	SWITCH_OFF,
	WRITE_PENDING,
};

struct rendezvous {
	enum change change;
	int error;
	u32 cpus, arrived, done, switched;
};

extern char kd_parked_nmi[];
extern u32 __num_online_cpus;
extern union task_struct init_task;

char kd_parked_idt[PAGE_SIZE] __attribute__((aligned(PAGE_SIZE)));

static bool look_for_patch(void *found, ulong address)
{
	*(bool *)found = kd_patches_surround(address);
	return !*(bool *)found;
}

static bool is_inside_patch(union task_struct *leader)
{
	const struct list_head *threads =
		(void *)(leader->signal + OFFSET__signal_struct__thread_head);
	bool found = false;

	/* No patch takes in an instruction at which a task can go to sleep. */
	kd_list_for_each(task, union task_struct, threads, thread_node)
		if (!found && task->bytes[OFFSET__task_struct__on_rq])
			arch_stack_walk(look_for_patch, &found, task, NULL);
	return found;
}

/* All CPUs stopped. Was a task preempted between two instructions that are to become one? */
static bool task_is_in_the_way(void)
{
	kd_list_for_each(leader, union task_struct, &init_task.tasks, tasks)
		if (is_inside_patch(leader))
			return true;
	return false;
}

/* Needs text_mutex, and readable code. A kprobe that is not armed would still put our bytes back.
 */
static bool can_restore(void)
{
	struct kd_status status = {};

	kd_patches_status(&status);
	return !status.changed_sites && !status.probed_sites;
}

/* All CPUs stopped. text_mutex has been held since the bytes were compared. */
static int patch(enum change change)
{
	u32 previous;

	if (change == SWITCH_ON && task_is_in_the_way())
		return -EAGAIN;
	/* This runs in another task than the one that asked for it. */
	previous = kd_open(KD_RIGHTS_MONITOR);
	if (change == SWITCH_OFF)
		kd_patches_restore();
	else
		kd_patches_write();
	kofferdam_close(previous);
	if (change != WRITE_PENDING)
		kd_verw_in_entry_text(change == SWITCH_ON);
	return 0;
}

static void wait_for(const u32 *counter, u32 value)
{
	while (load_acquire(*counter) != value)
		asm volatile("pause");
}

/*
 * On every CPU, with interrupts off. An NMI could still run code that is half written, so for
 * this moment NMIs go to a stub that only notes them, and they are raised again afterwards.
 */
static int patch_stopped(void *data)
{
	struct descriptor_table parked = { sizeof(kd_parked_idt) - 1, kd_parked_idt }, kernels;
	struct rendezvous *meeting = data;
	u32 leaf = 0;
	bool leader, nmi;

	asm volatile("sidt %0" : "=m"(kernels));
	kofferdam_load_idt(&parked);
	leader = atomic_add(meeting->arrived, 1) == meeting->cpus;
	if (leader) {
		meeting->error = patch(meeting->change);
		store_release(meeting->done, 1);
	}
	wait_for(&meeting->done, 1);
	/* Serialise, so that this CPU fetches the new bytes. */
	asm volatile("cpuid" : "+a"(leaf) : : "ebx", "ecx", "edx", "memory");

	if (!meeting->error && meeting->change == SWITCH_ON)
		kd_cpu_enable();
	else if (meeting->change == SWITCH_OFF)
		kd_cpu_disable();
	atomic_add(meeting->switched, 1);
	wait_for(&meeting->switched, meeting->cpus);

	kofferdam_load_idt(&kernels);
	nmi = kd_this_cpu->nmi_pending;
	kd_this_cpu->nmi_pending = 0;
	if (nmi)
		asm volatile("int %0" : : "i"(NMI_VECTOR) : "memory");
	return 0;
}

static int stop_and_patch(enum change change)
{
	struct rendezvous meeting = { .change = change, .cpus = __num_online_cpus };

	return stop_machine_cpuslocked(patch_stopped, &meeting, __cpu_online_mask) ?: meeting.error;
}

static void prepare_parked_idt(void)
{
	struct idt_gate *nmi = (struct idt_gate *)kd_parked_idt + NMI_VECTOR;
	struct descriptor_table kernels;

	asm volatile("sidt %0" : "=m"(kernels));
	memcpy(kd_parked_idt, kernels.base, sizeof(kd_parked_idt));
	nmi->low = (ulong)kd_parked_nmi;
	nmi->middle = (ulong)kd_parked_nmi >> 16;
	nmi->high = (ulong)kd_parked_nmi >> 32;
}

/* Each of these replaces one instruction, so no task can be in the way. */
int kd_sites_write_pending(void)
{
	int error = kd_patches_pending() ? stop_and_patch(WRITE_PENDING) : 0;

	kd_patches_drop_pending();
	return error;
}

static int write_plan(void)
{
	int error = kd_planned_prepare() ? stop_and_patch(SWITCH_ON) : -EBUSY;

	for (int i = 1; error == -EAGAIN && i < ATTEMPTS; i++) {
		msleep(PAUSE_MILLISECONDS);
		error = stop_and_patch(SWITCH_ON);
	}
	kd_patches_drop_pending();
	return error;
}

/* Would kd_sites_patch(false) work now? */
bool kd_sites_can_restore(void)
{
	u32 previous = kofferdam_open_code();
	bool can;

	mutex_lock(&text_mutex);
	can = can_restore();
	mutex_unlock(&text_mutex);
	kofferdam_close(previous);
	return can;
}

/* All or nothing. No page has a key when this runs, and gates are not armed. */
int kd_sites_patch(bool on)
{
	int error;

	if (on) {
		prepare_parked_idt();
		kd_guards_init();
		/* The wrappers must never see a word of 0. */
		kd_cpu_set_words(KD_RIGHTS_CORE);
	}
	kd_lock_kprobes();
	cpus_read_lock();
	mutex_lock(&text_mutex);
	if (on)
		error = write_plan();
	else
		error = can_restore() ? stop_and_patch(SWITCH_OFF) : -EBUSY;
	kd_slots_reclaim();
	mutex_unlock(&text_mutex);
	cpus_read_unlock();
	kd_unlock_kprobes();
	if (on == (error != 0))
		kd_cpu_set_words(0);
	return error;
}
