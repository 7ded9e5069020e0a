// SPDX-License-Identifier: GPL-2.0
/* Patch the kernel's text and switch PKS, on all CPUs at once; and undo both. */
#include "monitor.h"

#define OP_CALL 0xe8
#define CALL_SIZE 5
#define NMI_VECTOR 2

struct kd_site {
	u8 *call;
	const u8 *original, *replacement;
};

struct idt_gate {
	u16 low, segment, bits, middle;
	u32 high, reserved;
};

struct idt_register {
	u16 limit;
	const void *base;
} __attribute__((packed));

struct rendezvous {
	bool on;
	u32 cpus, arrived, done, switched, changed;
};

extern const struct kd_site kd_sites[], kd_sites_end[];
extern char kd_parked_nmi[];
extern u32 __num_online_cpus;

static struct idt_gate parked_idt[256] __attribute__((aligned(PAGE_SIZE)));

static s32 distance(const struct kd_site *site, bool patched)
{
	return (patched ? site->replacement : site->original) - site->call - CALL_SIZE;
}

/* How many calls are not as we expect: a kprobe or another patcher has them. */
ulong kd_sites_changed(bool patched)
{
	u32 previous = kofferdam_open_code();
	ulong changed = 0;

	kd_for_each(site, kd_sites, kd_sites_end)
		changed += *site->call != OP_CALL ||
			   *(s32 *)(site->call + 1) != distance(site, patched);
	kofferdam_close(previous);
	return changed;
}

static void patch(struct rendezvous *meeting)
{
	meeting->changed = kd_sites_changed(!meeting->on);
	if (meeting->changed)
		return;
	kd_for_each(site, kd_sites, kd_sites_end) {
		s32 value = distance(site, meeting->on);

		text_poke(site->call + 1, &value, sizeof(value));
	}
	kd_verw_in_entry_text(meeting->on);
}

static void wait_for(const u32 *counter, u32 value)
{
	while (load_acquire(*counter) != value)
		asm volatile("pause");
}

/*
 * On every CPU, with interrupts off. An NMI could still run a call that is half written, so for
 * this moment NMIs go to a stub that only notes them, and they are raised again afterwards.
 */
static int patch_stopped(void *data)
{
	struct idt_register parked = { sizeof(parked_idt) - 1, parked_idt }, kernels;
	struct rendezvous *meeting = data;
	u32 leaf = 0;
	bool leader, nmi;

	asm volatile("sidt %0; lidt %1" : "=&m"(kernels) : "m"(parked) : "memory");
	leader = atomic_add(meeting->arrived, 1) == meeting->cpus;
	if (leader) {
		patch(meeting);
		store_release(meeting->done, 1);
	}
	wait_for(&meeting->done, 1);
	/* Serialise, so that this CPU fetches the new bytes. */
	asm volatile("cpuid" : "+a"(leaf) : : "ebx", "ecx", "edx", "memory");

	if (!meeting->changed && meeting->on)
		kd_cpu_enable();
	else if (!meeting->changed)
		kd_cpu_disable();
	atomic_add(meeting->switched, 1);
	wait_for(&meeting->switched, meeting->cpus);

	asm volatile("lidt %0" : : "m"(kernels) : "memory");
	nmi = kd_this_cpu->nmi_pending;
	kd_this_cpu->nmi_pending = 0;
	if (nmi)
		asm volatile("int %0" : : "i"(NMI_VECTOR) : "memory");
	return 0;
}

static void prepare_parked_idt(void)
{
	struct idt_gate *nmi = &parked_idt[NMI_VECTOR];
	struct idt_register kernels;

	asm volatile("sidt %0" : "=m"(kernels));
	memcpy(parked_idt, kernels.base, sizeof(parked_idt));
	nmi->low = (ulong)kd_parked_nmi;
	nmi->middle = (ulong)kd_parked_nmi >> 16;
	nmi->high = (ulong)kd_parked_nmi >> 32;
}

/* All or nothing. No page has a key when this runs, and gates are not armed. */
int kd_sites_patch(bool on)
{
	struct rendezvous meeting = { .on = on };
	int error;

	prepare_parked_idt();
	/* The wrappers must never see a word of 0. */
	if (on)
		kd_cpu_set_words(KD_RIGHTS_CORE);
	cpus_read_lock();
	mutex_lock(&text_mutex);
	meeting.cpus = __num_online_cpus;
	error = stop_machine_cpuslocked(patch_stopped, &meeting, __cpu_online_mask);
	mutex_unlock(&text_mutex);
	cpus_read_unlock();
	if (!error && meeting.changed)
		error = -EBUSY;
	if (on == (error != 0))
		kd_cpu_set_words(0);
	return error;
}
