/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The monitor's per-CPU state. Compartments may write ordinary per-CPU data, so it needs a page
 * of its own. It lies in the padding of the page that holds the GDT: that page is at a distance
 * from %gs that is known offline, nothing else uses it, and it can take the core's key.
 */
#pragma once

#include "facts.h"

#define KD_CPU_OFFSET (SIZE__gdt_page - KD_CPU_SIZE)
#define KD_CPU_NMI_PENDING 16

#define MSR_PKRS 0x6e1
#define PF_WRITE 0x02
#define PF_KEY 0x20

/* How rewriter/plan/kernel.py has a handler wrapped. DEBUG to READER have their own stacks. */
#define KD_TRAP_PLAIN 0
#define KD_TRAP_PAGE_FAULT 1
#define KD_TRAP_DEBUG 2
#define KD_TRAP_UNMASKABLE 3
#define KD_TRAP_READER 4
#define KD_TRAP_INVALID_OP 5
/* A page fault that is not about a key. */
#define KD_TRAP_BAD_PAGE 6
#define KD_TRAP_FRAME_SIZE 48

#ifdef __ASSEMBLER__
/* clang-format off */
#define CPU(offset) %gs:gdt_page + KD_CPU_OFFSET + offset(%rip)
#define CUR_DOMAIN CPU(KD_CPU_DOMAIN)
/* clang-format on */
#else
#include "pks/paging.h"

#define CR0_WP (1UL << 16)
#define CR4_PKS (1UL << 24)

struct kd_cpu {
	/*
	 * The current domain: the running code's rights, or 0 while protection is off. It is
	 * written before PKRS is lowered and after it is raised, so whenever it holds
	 * KD_RIGHTS_CORE, so does PKRS. The upper half is for single steps, and identifies a strict
	 * compartment's stack.
	 */
	u64 cur_domain;
	u64 writes;
	u64 nmi_pending;
	u64 raises;
	u64 steps;
	u64 interrupts;
	u64 nmis;
	u64 switches;
	u64 stores;
	u64 neighbour_writes;
	u64 table_writes;
	/* See kd_is_reporting(). Used without keys too, so apply does not clear it. */
	u64 reporting;
	/* For each strict compartment, an unused private stack. Valid only if negative. */
	long spares[KD_MAX_STRICT];
	struct kd_free_list tables[KD_TABLE_ORDERS];
	u64 cred_openings, cred_faults;
	u64 evicted_writes;
};

_Static_assert(SIZE__gdt_page == PAGE_SIZE && SIZE__gdt_page__gdt <= KD_CPU_OFFSET, "no padding");
_Static_assert(sizeof(struct kd_cpu) <= KD_CPU_SIZE, "struct kd_cpu has outgrown its place");
_Static_assert(offsetof(struct kd_cpu, cur_domain) == KD_CPU_DOMAIN, "gates disagree");
_Static_assert(offsetof(struct kd_cpu, writes) == KD_CPU_WRITES, "gates disagree");
_Static_assert(offsetof(struct kd_cpu, nmi_pending) == KD_CPU_NMI_PENDING,
	       "trap/entry.S disagrees");
_Static_assert(offsetof(struct kd_cpu, spares) == KD_CPU_SPARES, "gates disagree");

#define kd_this_cpu ((volatile struct kd_cpu __seg_gs *)((ulong)gdt_page + KD_CPU_OFFSET))

/* One instruction, so that neither an interrupt nor a migration can split it. */
#define kd_count(counter) asm volatile("incq %0" : "+m"(kd_this_cpu->counter))

#define kd_for_each_possible_cpu(cpu)              \
	for (u32 cpu = 0; cpu < nr_cpu_ids; cpu++) \
		if (__cpu_possible_mask[cpu / 64] >> cpu % 64 & 1)

static inline __attribute__((always_inline)) ulong kd_cpu_page(u32 cpu)
{
	return __per_cpu_offset[cpu] + (ulong)gdt_page;
}

static inline struct kd_cpu *kd_cpu(u32 cpu)
{
	return (struct kd_cpu *)(kd_cpu_page(cpu) + KD_CPU_OFFSET);
}

/* A return thunk counts call depth through %gs, which a CPU lacks as it comes up and in a kexec. */
#define WITHOUT_GS __attribute__((function_return("keep")))

static inline u32 kd_read_pkrs(void)
{
	u32 low, high;

	asm volatile("rdmsr" : "=a"(low), "=d"(high) : "c"(MSR_PKRS));
	return low;
}

/* Page-table isolation is in use. */
extern bool kd_has_pti;

void kd_cpu_init(void);
void kd_write_pkrs(u32 rights);
bool kd_cpu_has_fred(void);
const char *kd_cpu_unfit(bool for_keys);
const char *kd_cpu_unfit_for_software(void);
void kd_cpu_enable(void);
void kd_cpu_disable(void);
void kd_cpu_set_domains(u64 cur_domain);
void kd_cpu_status(struct kd_status *status);
#endif
