// SPDX-License-Identifier: GPL-2.0
/*
 * The slow path of the interrupt wrappers, and single steps. All of it runs with interrupts off,
 * before the kernel's own entry work or after it, and possibly inside an NMI.
 */
#include "pks/owner.h"
#include "pks/pages.h"
#include "pks/strict/level.h"
#include "pks/vkeys/vkeys.h"
#include "judge/access.h"
#include "guards/guards.h"
#include "trap/runaway.h"
#include "trap/strict/traps.h"

/* A step sets the trap flag and turns interrupts off. The old flags go in the current domain. */
#define STEP_FLAGS (X86_EFLAGS_IF | X86_EFLAGS_TF)
#define STEP_FLAGS_SHIFT 32
/* Set in the current domain if the step has cleared DEBUGCTL.BTF. */
#define STEP_HAD_BTF (1UL << 46)

#define MSR_DEBUGCTL 0x1d9
#define DEBUGCTL_BTF 2

#define DR6_BREAKPOINTS 0x000fUL
#define DR6_STEP 0x4000UL

#define IST_INDEX_DB 2
extern char cpu_tss_rw[];
#define debug_stack_top                                  \
	((volatile ulong __seg_gs *)((ulong)cpu_tss_rw + \
				     OFFSET__tss_struct__x86_tss__ist))[IST_INDEX_DB]

/*
 * Every debug exception starts at the top of one stack. If an NMI interrupts the debug handler, a
 * step inside the NMI would overwrite the handler's frames, so move the top below them meanwhile.
 */
static void spare_debug_stack(struct kd_trap *trap)
{
	ulong top = debug_stack_top;

	if (top - trap->regs->sp > SIZE__exception_stacks__DB_stack)
		return;
	trap->debug_stack = top;
	debug_stack_top = trap->regs->sp & ~15UL;
}

union traced_task {
	MEMBER(task_struct, ptrace, u32);
};

/* Both take %eax to %edi, in the order of their numbers. */
int rdmsr_safe_regs(u32 registers[8]);
int wrmsr_safe_regs(u32 registers[8]);

/* Set or clear DEBUGCTL.BTF. Returns whether the bit changed. */
static bool change_branch_trap(bool on)
{
	u32 registers[8] = { [1] = MSR_DEBUGCTL };

	if (rdmsr_safe_regs(registers) || !(registers[0] & DEBUGCTL_BTF) != on)
		return false;
	registers[0] ^= DEBUGCTL_BTF;
	return !wrmsr_safe_regs(registers);
}

static void begin_step(struct kd_trap *trap, u32 opened)
{
	ulong flags = trap->regs->flags;

	trap->cur_domain |= KD_STEPPING | (flags & STEP_FLAGS) << STEP_FLAGS_SHIFT;
	/* While a debugger steps a task by blocks, the trap flag would wait for a branch. */
	if (((union traced_task *)current_task())->ptrace && change_branch_trap(false))
		trap->cur_domain |= STEP_HAD_BTF;
	trap->pkrs = opened;
	trap->regs->flags = (flags & ~X86_EFLAGS_IF) | X86_EFLAGS_TF;
	kd_count(steps);
}

static void end_step(struct kd_trap *trap)
{
	trap->regs->flags &= ~STEP_FLAGS;
	trap->regs->flags |= trap->cur_domain >> STEP_FLAGS_SHIFT & STEP_FLAGS;
	if (trap->cur_domain & STEP_HAD_BTF)
		change_branch_trap(true);
	trap->cur_domain &= ~(KD_STEPPING | STEP_HAD_BTF | STEP_FLAGS << STEP_FLAGS_SHIFT);
	trap->pkrs = trap->cur_domain;
}

/* Hide our step from the kernel. Returns true if its debug handler has nothing else to see. */
static bool absorb_step(const struct pt_regs *regs)
{
	ulong dr6;

	if (regs->flags & X86_EFLAGS_TF)
		return false;
	asm volatile("mov %%dr6, %0" : "=r"(dr6));
	asm volatile("mov %0, %%dr6" : : "r"(dr6 & ~DR6_STEP));
	return !(dr6 & DR6_BREAKPOINTS);
}

/*
 * A compartment writes its own page while its virtual key is evicted. The step has the core's
 * rights, so a store that crosses into the next page is judged by that page.
 */
static enum kd_outcome write_evicted(const struct kd_trap *trap, ulong address, u32 key)
{
	struct kd_violation write = {
		.regs = trap->regs, .rights = trap->cur_domain, .key = key, .address = address
	};
	ulong room = PAGE_SIZE - address % PAGE_SIZE, size;

	/* The size is exact only up to a word. */
	if (room < sizeof(long) && (size = kd_access_size(&write)) > room && size <= sizeof(long)) {
		u32 next = kd_owner_at(address + room);

		if (next != KD_KEY_HEAP && next != kd_vkey_of(trap->cur_domain))
			return kd_judge_fault(trap->regs, trap->error, address + room, next,
					      trap->cur_domain);
	}
	return kd_access_repeat(&write, room) ? KD_RESUME : KD_STEP;
}

static enum kd_outcome judge(const struct kd_trap *trap, ulong address, u64 entry)
{
	u32 key = kd_key_of(entry), owner = kd_owner_of(entry);
	bool is_own = kd_is_vkey(owner) && owner == kd_vkey_of(trap->cur_domain);

	if (is_own && kd_vkey_gets_page(owner, address, key))
		return KD_RESUME;
	if (kd_is_plain_raise(trap->regs, key, trap->cur_domain))
		return KD_RAISE;
	if (!is_own)
		return kd_judge_fault(trap->regs, trap->error, address, owner, trap->cur_domain);
	return write_evicted(trap, address, key);
}

/* Resume the interrupted code. `opened` is its PKRS for a KD_STEP. */
static void go_on(struct kd_trap *trap, enum kd_outcome outcome, u32 opened)
{
	if (outcome == KD_FOLLOW || (outcome == KD_RESUME && trap->cur_domain & KD_FOLLOWING))
		outcome = kd_follow(trap->regs, trap->cur_domain);
	switch (outcome) {
	case KD_RAISE:
		trap->cur_domain = KD_RIGHTS_CORE;
		trap->pkrs = KD_RIGHTS_CORE;
		kd_count(raises);
		break;
	case KD_STEP:
		begin_step(trap, opened);
		break;
	case KD_FOLLOW:
		trap->cur_domain |= KD_FOLLOWING;
		begin_step(trap, trap->cur_domain);
		break;
	case KD_RESUME:
		trap->cur_domain &= ~KD_FOLLOWING;
		break;
	}
}

/* `held` is PKRS at the fault: wider than the current domain if a step needs a second key. */
static void key_fault(struct kd_trap *trap, u32 held)
{
	ulong address;
	u32 key, needed;
	u64 entry;

	asm volatile("mov %%cr2, %0" : "=r"(address));
	key = kd_key_of(entry = kd_entry_at(address));
	needed = KD_ACCESS_DISABLE(key) | (trap->error & PF_WRITE ? KD_WRITE_DISABLE(key) : 0);
	/*
	 * If no right is lacking, another CPU has just taken the key off the page. Stepping with
	 * the core's rights saves a PKRS write at each end.
	 */
	go_on(trap, held & needed ? judge(trap, address, entry) : KD_RESUME,
	      held & KD_RIGHTS_CORE & ~needed);
}

/* Returns whether the kernel's handler is to run. */
bool kd_trap_judge(struct kd_trap *trap, int kind, u32 held)
{
	/* Any exception ends a step: the instruction is done, or will be restarted. */
	bool stepped = trap->cur_domain & KD_STEPPING && kind != KD_TRAP_UNMASKABLE;
	struct kd_port_input input;

	trap->debug_stack = 0;
	trap->may_sleep = kind == KD_TRAP_BAD_PAGE;
	if (stepped)
		end_step(trap);
	if (kd_is_strict(trap->cur_domain) && kd_strict_trap(trap->regs, trap->cur_domain, kind))
		return false;

	switch (kind) {
	case KD_TRAP_PAGE_FAULT:
		key_fault(trap, held);
		return false;
	case KD_TRAP_DEBUG:
		if (stepped && absorb_step(trap->regs)) {
			go_on(trap, KD_RESUME, 0);
			return false;
		}
		/* A handler on an IST stack cannot be stepped, so open code and sealed pages. */
		kd_open(KD_RIGHTS_HANDLER);
		break;
	case KD_TRAP_INVALID_OP:
		trap->cur_domain &= ~KD_FOLLOWING;
		kofferdam_open_code();
		if ((input = kd_trapped_port_input(trap->regs)).size) {
			go_on(trap, kd_port_input(trap->regs, input, trap->cur_domain), 0);
			return false;
		}
		if (!kd_guard_trap(trap->regs, trap->cur_domain))
			return true;
		/* No guard lies inside a gate, so undo any PKRS write, even of core rights. */
		trap->pkrs = trap->cur_domain;
		return false;
	case KD_TRAP_READER:
		kd_open(KD_RIGHTS_HANDLER);
		break;
	case KD_TRAP_UNMASKABLE:
		spare_debug_stack(trap);
		if (kd_is_compartment(trap->cur_domain))
			kd_count(nmis);
		break;
	default:
		if (kd_is_compartment(trap->cur_domain))
			kd_count(interrupts);
	}
	/* The kernel's handler may do anything, so stop following the code here. */
	if (stepped)
		trap->cur_domain &= ~KD_FOLLOWING;
	return true;
}

/* Take the core's rights, and judge the trap. Returns whether the kernel's handler is to run. */
bool kd_trap_enter(struct kd_trap *trap, int kind)
{
	u32 held = kd_read_pkrs();

	trap->cur_domain = kd_this_cpu->cur_domain;
	/* Any other value of PKRS comes from a jump past a guard, and is not restored. */
	trap->pkrs = held == KD_RIGHTS_CORE || trap->cur_domain & KD_STEPPING
			     ? held
			     : (u32)trap->cur_domain;
	if (held != KD_RIGHTS_CORE) {
		kd_write_pkrs(KD_RIGHTS_CORE);
		kd_count(writes);
	}
	kd_this_cpu->cur_domain = KD_RIGHTS_CORE;
	return kd_trap_judge(trap, kind, held);
}

/* Returns whether to restore the interrupted rights. The task may be on another CPU by now. */
bool kd_trap_end(const struct kd_trap *trap)
{
	kofferdam_close(KD_RIGHTS_CORE);
	if (trap->debug_stack)
		debug_stack_top = trap->debug_stack;
	if (trap->cur_domain == KD_RIGHTS_CORE || !kd_is_armed())
		return false;
	/* A revert does not wait for a task that sleeps, and its stack may have lost its key. */
	if (kd_is_strict(trap->cur_domain) && trap->may_sleep && !kd_strict_is_on())
		return false;
	if (trap->pkrs != KD_RIGHTS_CORE)
		kd_count(writes);
	return true;
}

void kd_trap_leave(const struct kd_trap *trap)
{
	if (!kd_trap_end(trap))
		return;
	kd_this_cpu->cur_domain = trap->cur_domain;
	if (trap->pkrs != KD_RIGHTS_CORE)
		kd_write_pkrs(kd_pkrs_of(trap->pkrs));
}
