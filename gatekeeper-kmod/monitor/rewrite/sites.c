// SPDX-License-Identifier: GPL-2.0
/* Patch code that may be running, and switch PKS, on all CPUs at once; and undo both. */
#include "kernel/kprobes.h"
#include "kernel/tasks.h"
#include "pks/cpu.h"
#include "state/state.h"
#include "text/adapt.h"
#include "guards/guards.h"
#include "rewrite/rewrite.h"

#define NMI_VECTOR 2
#define PAUSE_MILLISECONDS 20
#define LONGEST_WAIT_MILLISECONDS 1000

struct idt_gate {
	u16 low, segment, bits, middle;
	u32 high, reserved;
};

struct rendezvous {
	/* One CPU runs `patch`; if that succeeds, every CPU runs `then`, which may be NULL. */
	int (*patch)(void *data);
	void (*then)(void);
	void *data;
	int error;
	u32 cpus, arrived, done, switched;
};

extern char kd_parked_nmi[];
extern u32 __num_online_cpus;

static void wait_for(const u32 *counter, u32 value)
{
	while (load_acquire(*counter) != value)
		asm volatile("pause");
}

/* FRED has no IDT, so there an NMI cannot be held back. */
static void load_idt(const struct descriptor_table *table)
{
	if (!kd_cpu_has_fred())
		kofferdam_load_idt(table);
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
	load_idt(&parked);
	leader = atomic_add(meeting->arrived, 1) == meeting->cpus;
	if (leader) {
		/* This is a stopper thread, which lacks the rights of the task that asked. */
		u32 previous = kd_open(KD_RIGHTS_MONITOR);

		meeting->error = meeting->patch(meeting->data);
		kofferdam_close(previous);
		store_release(meeting->done, 1);
	}
	wait_for(&meeting->done, 1);
	/* Serialise, so that this CPU fetches the new bytes. */
	asm volatile("cpuid" : "+a"(leaf) : : "ebx", "ecx", "edx", "memory");

	if (!meeting->error && meeting->then)
		meeting->then();
	atomic_add(meeting->switched, 1);
	wait_for(&meeting->switched, meeting->cpus);

	load_idt(&kernels);
	nmi = kd_this_cpu->nmi_pending;
	kd_this_cpu->nmi_pending = 0;
	if (nmi)
		asm volatile("int %0" : : "i"(NMI_VECTOR) : "memory");
	return 0;
}

static void prepare_parked_idt(void)
{
	struct idt_gate *nmi = (struct idt_gate *)kd_parked_idt + NMI_VECTOR;
	struct descriptor_table kernels;

	asm volatile("sidt %0" : "=m"(kernels));
	if (kd_cpu_has_fred())
		return;
	memcpy(kd_parked_idt, kernels.base, sizeof(kd_parked_idt));
	nmi->low = (ulong)kd_parked_nmi;
	nmi->middle = (ulong)kd_parked_nmi >> 16;
	nmi->high = (ulong)kd_parked_nmi >> 32;
}

static int stop_and_patch(int (*patch)(void *), void *data, void (*then)(void))
{
	struct rendezvous meeting = { patch, then, data, .cpus = __num_online_cpus };

	if (!kd_keyed || kd_software) {
		prepare_parked_idt();
		kd_guards_init();
	}
	return stop_machine_cpuslocked(patch_stopped, &meeting, __cpu_online_mask) ?: meeting.error;
}

/* Run `patch` with the monitor's rights and CPUs stopped. Needs the hotplug lock and text_mutex. */
int kd_patch_stopped(int (*patch)(void *), void *data)
{
	return stop_and_patch(patch, data, NULL);
}

static bool is_inside_patch(const struct kd_search *search __unused, ulong address)
{
	return kd_patches_surround(address);
}

/* All CPUs stopped. text_mutex has been held since the bytes were compared. */
static int write_pending(void *data)
{
	struct kd_search *search = data;

	/* Was a task preempted between two instructions that are to become one? */
	kd_find_runnable(search);
	if (search->count)
		return -EAGAIN;
	kd_patches_write();
	return 0;
}

static int write_plan(void *search)
{
	int error = write_pending(search);

	if (KD_PKS && !error)
		kd_verw_in_entry_text(true);
	return error;
}

static int restore_plan(void *data)
{
	const struct kd_sites *sites = data;

	kd_patches_restore(sites->flags);
	if (KD_PKS && sites->is_for_pks)
		kd_verw_in_entry_text(false);
	return 0;
}

/* Keep kprobes, CPUs, modules and their code as they are. */
void kd_lock_code(void)
{
	kd_lock_kprobes();
	cpus_read_lock();
	mutex_lock(&module_mutex);
	mutex_lock(&text_mutex);
}

void kd_unlock_code(void)
{
	mutex_unlock(&text_mutex);
	mutex_unlock(&module_mutex);
	cpus_read_unlock();
	kd_unlock_kprobes();
}

static void lock_kernel_text(void)
{
	kd_lock_kprobes();
	cpus_read_lock();
	mutex_lock(&text_mutex);
}

static void unlock_kernel_text(void)
{
	if (KD_PKS)
		kd_slots_reclaim();
	mutex_unlock(&text_mutex);
	cpus_read_unlock();
	kd_unlock_kprobes();
}

/* This and kd_sites_restore() are all or nothing. They run with no page keyed and no gate armed. */
int kd_sites_patch(const struct kd_sites *sites, u32 milliseconds, char *refusal)
{
	struct kd_search search = { .is_at = is_inside_patch };
	int (*write)(void *) = sites->is_for_pks ? write_plan : write_pending;
	void (*enable)(void) = sites->is_for_pks ? kd_cpu_enable : NULL;
	u32 waited = 0;
	int error = -EBUSY;

	/* The wrappers must never see a current domain of 0. Software checks have no wrappers. */
	kd_cpu_set_domains(sites->is_for_pks ? KD_RIGHTS_CORE : 0);
	lock_kernel_text();
	/* A task in the way needs only a turn on a CPU, and the locks are held meanwhile. */
	if (milliseconds > LONGEST_WAIT_MILLISECONDS)
		milliseconds = LONGEST_WAIT_MILLISECONDS;
	if (kd_planned_prepare(sites))
		while ((error = stop_and_patch(write, &search, enable)) == -EAGAIN &&
		       (waited += PAUSE_MILLISECONDS) < milliseconds)
			msleep(PAUSE_MILLISECONDS);
	kd_patches_drop_pending();
	unlock_kernel_text();
	if (error)
		kd_cpu_set_domains(0);
	if (error == -EAGAIN)
		snprintf(
			refusal, KD_REFUSAL_SIZE,
			"the task %s stays stopped inside code that the monitor patches; try again",
			search.first);
	return error;
}

int kd_sites_restore(const struct kd_sites *sites)
{
	struct kd_status status = {};
	int error = -EBUSY;

	lock_kernel_text();
	kd_patches_status(&status);
	if (!status.changed_sites && !status.probed_sites)
		error = stop_and_patch(restore_plan, (void *)sites,
				       sites->is_for_pks ? kd_cpu_disable : NULL);
	unlock_kernel_text();
	if (!error)
		kd_cpu_set_domains(0);
	return error;
}
