// SPDX-License-Identifier: GPL-2.0
/*
 * Copy and validate the frame of a trap in a strict compartment, which may have forged it. Runs
 * with the core's rights and interrupts off.
 */
#include "x86/insn.h"
#include "pks/domain.h"
#include "pks/pages.h"
#include "heap/strict/private.h"
#include "report/violations.h"
#include "trap/strict/traps.h"
#include "trap/trap.h"

#define UD2_SIZE 2

struct frame {
	ulong return_address;
	struct pt_regs regs;
};

/* The CPU aligns the stack before it pushes. */
_Static_assert(sizeof(struct frame) + 16 <= KD_TRAP_ROOM, "a copy would overlap its original");
_Static_assert(KD_TRAP_ROOM <= KD_HEADROOM, "a moved frame would overlap the stack in use");

extern const u8 kd_trap_kinds[];
extern char kd_leave_raise[], kd_leave_raised[], kd_depart_raise[], kd_depart_raised[];
extern char kd_wrap_raise[], kd_wrap_raised[], kd_enter_switch[], kd_resume_switch[];
extern char kd_abuse_trap[];
extern const u8 exc_nmi[];

/* A crossing interrupted with the core's rights resumes with strict ones, from a safe point. */
static void rewind(struct pt_regs *regs, const struct kd_stack *stack)
{
	if (within(regs->ip, kd_leave_raise, kd_leave_raised)) {
		regs->ip = (ulong)kd_leave_raise;
		regs->sp = stack->top;
	} else if (within(regs->ip, kd_depart_raise, kd_depart_raised)) {
		regs->ip = (ulong)kd_depart_raise;
		regs->sp = regs->bp - KD_DEPART_DEPTH;
	} else if (within(regs->ip, kd_wrap_raise, kd_wrap_raised)) {
		regs->ip = (ulong)kd_wrap_raise;
		regs->sp = regs->r10;
	} else if (regs->ip == (ulong)kd_enter_switch) {
		regs->sp = stack->top;
	} else if (regs->ip == (ulong)kd_resume_switch) {
		regs->sp = regs->bp;
	}
}

/*
 * An NMI can come while an interrupt of a crossing is still building its frame on the kernel's
 * stack. That interrupt also resumes with strict rights, so move its frame to the private stack.
 */
static void move_unfinished_frame(struct pt_regs *regs, const struct kd_stack *stack)
{
	ulong start = regs->sp, size = (ulong)stack->activation - start;
	ulong moved = stack->top + KD_HEADROOM - size;

	if (size > KD_TRAP_ROOM || !size)
		return;
	memcpy((void *)moved, (void *)start, size);
	kd_for_each(each, &regs->r15, &regs->di + 1)
		if (*each - start < size)
			*each += moved - start;
	regs->sp = moved;
}

/*
 * The kernel returns from an NMI through a second copy of the CPU's frame, just above the first. A
 * nested NMI overwrites the second to repeat the handler, which then rebuilds it from the first.
 */
static void redirect_nmi(const struct pt_regs *regs, ulong old_ip, ulong old_sp)
{
	struct pt_regs *second = (void *)(regs + 1) - offsetof(struct pt_regs, ip);

	if ((regs->ip != old_ip || regs->sp != old_sp) && second->ip == old_ip) {
		second->ip = regs->ip;
		second->sp = regs->sp;
	}
}

/*
 * The frame must be on the private stack, or just below the activation record. Anywhere else, it
 * may have been pushed just after a write of PKRS, over other data.
 */
static void copy_frame(struct frame *copy, const struct frame *frame, const struct kd_stack *stack)
{
	if (!kd_is_on_stack(stack, (ulong)frame, sizeof(*frame)) &&
	    (ulong)stack->activation - (ulong)frame > KD_TRAP_ROOM)
		panic("kofferdam: %s has left its stack\n",
		      kd_domain_name(kd_domain_with(stack->cur_domain)));
	memcpy(copy, frame, sizeof(*frame));
}

/* Can the CPU have pushed this frame? If not, turn it into that of a gate's failed check. */
static bool is_genuine(struct pt_regs *regs, const struct kd_stack *stack)
{
	u16 code, data;

	asm("mov %%cs, %0; mov %%ss, %1" : "=r"(code), "=r"(data));
	if ((u16)regs->cs == code && kd_is_on_stack(stack, regs->sp, 0))
		return true;
	*regs = (struct pt_regs){
		.ip = (ulong)kd_abuse_trap, .cs = code, .sp = stack->top, .ss = data
	};
	return false;
}

static bool is_key_fault(const struct kd_trap *trap)
{
	long address;

	asm volatile("mov %%cr2, %0" : "=r"(address));
	return trap->error & PF_KEY && address < 0;
}

/* `held` is PKRS at the trap, used only in a step. Returns the kernel handler to run, or NULL. */
const void *kd_strict_trap_enter(struct kd_trap *trap, u32 site, const struct frame *frame,
				 u32 held)
{
	struct frame *copy = (void *)trap->regs - offsetof(struct frame, regs);
	const struct kd_stack *stack = kd_stack_of(trap->cur_domain);
	int kind = kd_trap_kinds[site];

	if (held != KD_RIGHTS_CORE)
		kd_count(writes);
	if (copy != frame)
		copy_frame(copy, frame, stack);
	copy->return_address = (ulong)kd_sites[site].call + BRANCH_SIZE;
	if (!(trap->cur_domain & KD_STEPPING)) {
		ulong ip = trap->regs->ip, sp = trap->regs->sp;

		held = trap->cur_domain;
		rewind(trap->regs, stack);
		if (kind == KD_TRAP_UNMASKABLE)
			move_unfinished_frame(trap->regs, stack);
		if (kd_sites[site].original == exc_nmi)
			redirect_nmi(trap->regs, ip, sp);
	}
	trap->pkrs = held;
	if ((kind < KD_TRAP_DEBUG || kind > KD_TRAP_READER) && !is_genuine(trap->regs, stack))
		kind = KD_TRAP_INVALID_OP;
	if (kind == KD_TRAP_PAGE_FAULT && !is_key_fault(trap))
		kind = KD_TRAP_BAD_PAGE;
	return kd_trap_judge(trap, kind, held) ? kd_sites[site].original : NULL;
}

/* Every name in a genuine report lies in the monitor's tables. */
static const char *if_ours(const char *name)
{
	return (long)name < 0 && kd_key_at((ulong)name) == KD_KEY_MONITOR ? name : NULL;
}

/* Report a violation that a hook or a helper's gate found with strict rights, and passed by ud2. */
void kd_strict_report(struct pt_regs *regs, u32 rights)
{
	const struct kd_rules *rules = load_acquire(kd_rules);
	struct kd_violation violation;

	if (rules && !copy_from_kernel_nofault(&violation, (void *)regs->di, sizeof(violation)) &&
	    violation.access <= KD_POINTER && violation.action <= KD_PANICKED) {
		struct kd_policy *policy = rules->policy;
		ulong test = violation.test - policy->tests;
		bool is_test = test < (ulong)(policy->tests_end - policy->tests);

		violation.regs = regs;
		violation.test = is_test ? &policy->tests[test] : NULL;
		violation.hits = is_test ? &policy->hits[test] : NULL;
		violation.target = if_ours(violation.target);
		violation.target_module =
			violation.target ? if_ours(violation.target_module) : NULL;
		violation.owner_name = if_ours(violation.owner_name);
		violation.callee = if_ours(violation.callee);
		violation.place = NULL;
		if (violation.action > KD_BLOCKED) {
			violation.domain = kd_domain_with(rights);
			violation.action = kd_response(rules, violation.domain);
		}
		kd_report(&violation);
	}
	regs->ip += UD2_SIZE;
}
