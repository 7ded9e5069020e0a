// SPDX-License-Identifier: GPL-2.0
/* Switch PKS on and off on a CPU, and say whether this machine can run with it. */
#include "pks/cpu.h"
#include "pks/strict/level.h"

#define CPUID_PKS (1u << 31)
#define CR4_FRED (1UL << 32)

extern const char *const x86_cap_flags[];
extern char boot_cpu_data[];
extern bool uniproc_patched;

bool kd_has_pti;

static ulong read_cr4(void)
{
	ulong cr4;

	asm volatile("mov %%cr4, %0" : "=r"(cr4));
	return cr4;
}

static u32 cpuid_ecx(u32 leaf, u32 *eax)
{
	u32 ebx, ecx = 0, edx;

	asm volatile("cpuid" : "=a"(*eax), "=b"(ebx), "+c"(ecx), "=d"(edx) : "0"(leaf));
	return ecx;
}

/* The numbers of the kernel's own feature bits are not in BTF, but their names are in memory. */
static bool kernel_has_feature(const char *name)
{
	const u32 *words = (u32 *)(boot_cpu_data + OFFSET__cpuinfo_x86__x86_capability);

	for (u32 bit = 0; bit < 8 * SIZE__cpuinfo_x86__x86_capability; bit++) {
		const char *flag;

		/* The array of names ends before the words for bugs. */
		if (words[bit / 32] >> bit % 32 & 1 && bit < KD_CPU_FLAG_COUNT &&
		    (flag = x86_cap_flags[bit]) && !strcmp(flag, name))
			return true;
	}
	return false;
}

void kd_cpu_init(void)
{
	kd_has_pti = kernel_has_feature("pti");
}

bool kd_cpu_has_fred(void)
{
	return read_cr4() & CR4_FRED;
}

static const char *may_grow(void)
{
#if HAS__uniproc_patched
	/* The kernel would put its lock prefixes back, into instructions moved by then. */
	if (uniproc_patched && nr_cpu_ids > 1)
		return "the kernel has patched itself for one CPU; bring a second one online first";
#endif
	return NULL;
}

/* Why software checks cannot be switched on here, or NULL. */
const char *kd_cpu_unfit_for_software(void)
{
#if HAS__sme_me_mask
	extern const u64 sme_me_mask;

	/* The monitor's walks of page tables would take the encryption bit for part of an address.
	 */
	if (sme_me_mask)
		return "AMD's memory encryption is in use, which software checks do not support";
#endif
	return may_grow();
}

/* Why protection cannot be switched on here, or NULL. */
const char *kd_cpu_unfit(bool for_keys)
{
	u32 last_leaf, unused;
	u16 code_segment;
	const char *unfit;

	asm("mov %%cs, %0" : "=r"(code_segment));
	if (code_segment & 3)
		return "this is a paravirtualised guest; run it as PVH or HVM";
	if (!for_keys)
		return NULL;
	cpuid_ecx(0, &last_leaf);
	if (last_leaf < 7 || !(cpuid_ecx(7, &unused) & CPUID_PKS))
		return "this CPU has no PKS";
	if (kd_cpu_has_fred())
		return "FRED is in use; boot with fred=off";
	if ((unfit = kd_strict_unfit(read_cr4())))
		return unfit;
	if (read_cr4() & CR4_PKS)
		return "something else is using PKS";
	if ((unfit = may_grow()))
		return unfit;
	kd_for_each_possible_cpu(cpu)
		if (memchr_inv(kd_cpu(cpu), 0, offsetof(struct kd_cpu, reporting)))
			return "something else is using the padding of the GDT's page";
	return NULL;
}

/* Interrupts off. */
void kd_cpu_enable(void)
{
	/* PKRS can keep an old value across a reset, so set it before enabling PKS. */
	kd_write_pkrs(KD_RIGHTS_CORE);
	/* A hibernation image has KD_RIGHTS_READER here, from the code that saved it. */
	kd_this_cpu->cur_domain = KD_RIGHTS_CORE;
	/* This also sets the bit in the shadow that the kernel and KVM reload CR4 from. */
	cr4_update_irqsoff(CR4_PKS, 0);
	/* QEMU flushes its TLB for this write, and not for the one to CR4. */
	kd_write_pkrs(KD_RIGHTS_CORE);
}

/* Interrupts off. */
void kd_cpu_disable(void)
{
	cr4_update_irqsoff(0, CR4_PKS);
	kd_write_pkrs(0);
}

/* Set the current domain of all CPUs, offline ones too. Only while no call is patched. */
void kd_cpu_set_domains(u64 cur_domain)
{
	kd_for_each_possible_cpu(cpu) {
		memset(kd_cpu(cpu), 0, offsetof(struct kd_cpu, reporting));
		kd_cpu(cpu)->cur_domain = cur_domain;
	}
}

/* Runs in an interrupt, so with the core's rights. */
static void check_cpu(void *data)
{
	struct kd_status *status = data;
	ulong cr0;

	asm volatile("mov %%cr0, %0" : "=r"(cr0));
	atomic_add(status->cpus, 1);
	if (read_cr4() & CR4_PKS && cr0 & CR0_WP && kd_read_pkrs() == KD_RIGHTS_CORE)
		atomic_add(status->cpus_with_keys, 1);
}

/* Not every kernel's on_each_cpu_cond_mask() accepts NULL as the condition. */
static bool is_any_cpu(int cpu __unused, void *data __unused)
{
	return true;
}

void kd_cpu_status(struct kd_status *status)
{
	on_each_cpu_cond_mask(is_any_cpu, check_cpu, status, true, __cpu_online_mask);
	kd_for_each_possible_cpu(number) {
		struct kd_cpu *cpu = kd_cpu(number);

		status->pkrs_writes += READ_ONCE(cpu->writes);
		status->raises += READ_ONCE(cpu->raises);
		status->steps += READ_ONCE(cpu->steps);
		status->interrupts += READ_ONCE(cpu->interrupts);
		status->nmis += READ_ONCE(cpu->nmis);
		status->switches += READ_ONCE(cpu->switches);
		status->stores += READ_ONCE(cpu->stores);
		status->neighbour_writes += READ_ONCE(cpu->neighbour_writes);
		status->table_writes += READ_ONCE(cpu->table_writes);
	}
}
