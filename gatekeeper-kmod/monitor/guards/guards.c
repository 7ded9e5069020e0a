// SPDX-License-Identifier: GPL-2.0
/* The C half of the guards of privileged instructions: tests of operands, and the trap handler. */
#include "pks/cpu.h"
#include "pks/domain.h"
#include "pks/strict/level.h"
#include "state/loaded.h"
#include "unwind/walk.h"
#include "report/doubtful.h"
#include "judge/access.h"
#include "guards/guards.h"

#define MSR_DISTANCE(signature) ((signature).mark >> 8 & 0xff)
/* All CPUs' entry areas lie in the fourth 512 GiB from the top. */
#define ENTRY_AREAS_SHIFT 39
#define ENTRY_AREAS (-4L)

/* A guard's trap: ud2, and a nop whose displacement says which guard it is. */
struct signature {
	u8 opcodes[5];
	u32 mark;
} __attribute__((packed));

char kd_parked_idt[PAGE_SIZE] __attribute__((aligned(PAGE_SIZE)));
static const void *idt_in_use;
/* A hash table from the address of a GDT to its CPU's number plus 1. It is at most half full. */
static u16 gdt_owners[KD_PKS ? 4 * 8 * SIZE__cpumask : 2];

extern char idt_table[], bringup_idt_table[], cpu_tlbstate[];

static const char registers[][20] = {
	[KD_GUARD_PKRS] = "PKRS",
	[KD_GUARD_CR0] = "CR0.WP",
	[KD_GUARD_CR3] = "CR3",
	[KD_GUARD_CR4] = "CR4.PKS",
	[KD_GUARD_GDT] = "GDT",
	[KD_GUARD_IDT] = "IDT",
	[KD_GUARD_LDT] = "LDT",
	[KD_GUARD_TR] = "TR",
	[KD_GUARD_STORE] = "descriptor store",
};

/* Called before any guard is in place, or while none can refuse. */
void kd_guards_init(void)
{
	struct descriptor_table idt;

	asm volatile("sidt %0" : "=m"(idt));
	idt_in_use = idt.base;
	kofferdam_boot_root = (ulong)init_top_pgt - START_KERNEL_MAP + phys_base;
}

/*
 * Any context, and no %gs. The kernel loads an empty IDT to reset the machine. No other limit is
 * checked, since every exit from a KVM guest sets the limit to its maximum.
 */
WITHOUT_GS bool kd_is_kernels_idt(const struct descriptor_table *table)
{
	const void *base = table->base;

	/* Always allow the bring-up IDT: a CPU that is coming up would die at the guard. */
#if HAS__bringup_idt_table || HAS__early_setup_idt
	if (base == bringup_idt_table)
		base = idt_table;
#endif
	return !table->limit || base == idt_in_use || base == idt_table || base == kd_parked_idt;
}

/* Each CPU's GDT is mapped twice. Only the mapping in its entry area is loaded with %gs set up. */
static inline __attribute__((always_inline)) bool is_gdt_of(u32 cpu, const void *base)
{
	return (long)base >> ENTRY_AREAS_SHIFT == ENTRY_AREAS ? base == get_cpu_entry_area(cpu)
							      : (ulong)base == kd_cpu_page(cpu);
}

/* The row of gdt_owners for the GDT at `base`, or the free row where it would go. */
static inline __attribute__((always_inline)) u16 *gdt_row(const void *base)
{
	ulong at =
		hash_address((ulong)base / PAGE_SIZE, 31 - __builtin_clz(ARRAY_SIZE(gdt_owners)));

	while (gdt_owners[at] && !is_gdt_of(gdt_owners[at] - 1, base))
		at = (at + 1) % ARRAY_SIZE(gdt_owners);
	return &gdt_owners[at];
}

void kd_guards_list_gdts(void)
{
	kd_for_each_possible_cpu(cpu) {
		*gdt_row(get_cpu_entry_area(cpu)) = cpu + 1;
		*gdt_row((void *)kd_cpu_page(cpu)) = cpu + 1;
	}
}

/* Any context, and no %gs. A KVM host comes here each time that it schedules a virtual CPU out. */
WITHOUT_GS bool kd_is_kernels_gdt(const struct descriptor_table *table)
{
	return !table->limit || *gdt_row(table->base);
}

/* Control flow is hijacked and the register already loaded, so not even a trap can be trusted. */
void kd_guard_bypassed(u32 guard)
{
	panic("kofferdam: something jumped past the guard of %s\n",
	      registers[guard % ARRAY_SIZE(registers)]);
}

static bool read_signature(ulong ip, struct signature *signature)
{
	static const u8 opcodes[] = { 0x0f, 0x0b, 0x0f, 0x1f, 0x80 };

	return (kd_module_at(ip) || kd_in_monitor(ip)) &&
	       !copy_from_kernel_nofault(signature, (void *)ip, sizeof(*signature)) &&
	       !memcmp(signature->opcodes, opcodes, sizeof(opcodes)) &&
	       signature->mark >> 16 == KD_GUARD_MARK >> 16 &&
	       (u8)signature->mark < ARRAY_SIZE(registers);
}

/* If the code is prepared for its write of an MSR to fail, let it fail. */
static bool fail_msr_write(struct pt_regs *regs, ulong write)
{
	struct pt_regs failed = *regs;

	failed.ip = write;
	/* The guard has subtracted MSR_PKRS from %rcx. */
	failed.cx += MSR_PKRS;
	if (!kd_access_fail(&failed, 0, 0))
		return false;
	*regs = failed;
	return true;
}

/* Force WP or PKS on, but let the register's other bits load: a TLB flush may depend on them. */
static bool correct(u32 guard, ulong *value)
{
	if (guard == KD_GUARD_CR0)
		*value |= CR0_WP;
	if (guard == KD_GUARD_CR4) {
		*value |= CR4_PKS;
		/* The kernel makes each later value from this copy. */
		*(volatile ulong __seg_gs *)((ulong)cpu_tlbstate + OFFSET__tlb_state__cr4) |=
			CR4_PKS;
	}
	return guard == KD_GUARD_CR0 || guard == KD_GUARD_CR4;
}

/*
 * If this invalid opcode is a guard's trap, handle it and return true. Interrupts off, code
 * readable, and possibly inside an NMI. A write of PKRS that has landed is undone on the way back.
 */
bool kd_guard_trap(struct pt_regs *regs, u32 rights)
{
	const struct kd_rules *rules = load_acquire(kd_rules);
	struct kd_domain domain = kd_domain_with(rights);
	struct pt_regs at_trap = *regs;
	struct kd_violation violation = {
		.regs = &at_trap,
		.domain = domain,
		.key = KD_KEY_MONITOR,
		.access = KD_INSTRUCTION,
		.action = kd_response(rules, domain),
	};
	struct signature signature;
	u8 guard;

	if (!read_signature(regs->ip, &signature))
		return false;
	guard = signature.mark;
	regs->ip += sizeof(signature);
	regs->flags |= X86_EFLAGS_ZF;
	if (!kd_is_armed() ||
	    (guard == KD_GUARD_STORE && kd_last_exit(&at_trap, domain) == KD_BORROWED))
		return true;

	violation.target = registers[guard];
	if (guard == KD_GUARD_PKRS) {
		violation.source = at_trap.ip;
		violation.address = (u32)regs->ax;
		if (fail_msr_write(regs, at_trap.ip - MSR_DISTANCE(signature)) &&
		    !kd_is_compartment(rights))
			violation.action = KD_BLOCKED;
	} else {
		/* The routine in loads.S has pushed one register below its return address. */
		violation.source = ((ulong *)regs->sp)[1];
		violation.address = guard == KD_GUARD_STORE ? 0 : regs->di;
		/* Reading a descriptor register changes nothing, and hypervisors rightly do it. */
		if (guard == KD_GUARD_STORE && !kd_is_strict(rights) &&
		    kd_allow_doubtful(&violation))
			return true;
		/* Audit lets through what stock would, and stock has no keys to switch off. */
		if (kd_is_auditing(rules) && guard != KD_GUARD_CR4)
			violation.action = KD_LOGGED;
		else if (!kd_has_trusted_trace(rights) || !correct(guard, &regs->di))
			regs->flags &= ~X86_EFLAGS_ZF;
		if (guard == KD_GUARD_CR3 && violation.action != KD_LOGGED &&
		    kd_has_trusted_trace(rights) && kd_is_called_by(&at_trap, KD_MAY_SWITCHER))
			violation.action = KD_PANICKED;
	}
	kd_report(&violation);
	return true;
}
