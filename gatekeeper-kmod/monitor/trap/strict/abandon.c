// SPDX-License-Identifier: GPL-2.0
/*
 * When a strict compartment's stack or control flow is corrupted, the entry's caller is still
 * sound. So the entry is made to return an error. Whatever the compartment has locked stays locked.
 */
#include "pks/cpu.h"
#include "pks/domain.h"
#include "heap/strict/private.h"
#include "report/violations.h"
#include "trap/strict/traps.h"

#define TASK_RUNNING 0

extern char kofferdam_leave[], kd_abuse_trap[], kd_smash_trap[];

static void abandon(struct pt_regs *regs, u64 cur_domain, struct kd_violation *violation)
{
	const struct kd_stack *stack = kd_stack_of(cur_domain);
	struct pt_regs at_trap = *regs;

	violation->regs = &at_trap;
	violation->domain = kd_domain_with(cur_domain);
	violation->source = regs->ip;
	violation->action = kd_response(load_acquire(kd_rules), violation->domain);
	/* Even audit mode must abandon the entry, but it kills no task. */
	if (kd_is_auditing(kd_rules))
		violation->action = KD_BLOCKED;
	kd_report(violation);
	/* Never reuse the stack: a wait queue or a timer may still point into it. */
	if (stack->activation->stack)
		WRITE_ONCE(stack->activation->stack->is_ruined, true);
	stack->activation->stack = NULL;
	stack->activation->caller = stack->activation->caller ?: KD_RIGHTS_CORE;
	*(u32 *)(current_task()->bytes + OFFSET__task_struct____state) = TASK_RUNNING;
	regs->flags = stack->activation->flags;
	regs->sp = stack->top;
	regs->bp = (ulong)&stack->activation->frame;
	regs->ax = -EFAULT;
	regs->ip = (ulong)kofferdam_leave;
}

/* Handle a trap in a strict compartment. Returns false to leave it to the usual handling. */
bool kd_strict_trap(struct pt_regs *regs, u64 cur_domain, int kind)
{
	struct kd_violation violation = {
		.key = kd_sgt.compartments[kd_domain_with(cur_domain).number].key,
		.access = KD_WRITE,
	};

	if (kind == KD_TRAP_INVALID_OP && regs->ip == (ulong)kd_report_confined) {
		kd_strict_report(regs, cur_domain);
		return true;
	}
	/* Under a spin lock or RCU the entry cannot be abandoned safely; behave as on stock. */
	if (kd_is_atomic()) {
		if (regs->ip != (ulong)kd_smash_trap && regs->ip != (ulong)kd_abuse_trap)
			return false;
		kofferdam_close(KD_RIGHTS_CORE);
		panic("kofferdam: the stack or control flow of %s is corrupted\n",
		      kd_key_name(violation.key));
	}
	if (kind == KD_TRAP_INVALID_OP && regs->ip == (ulong)kd_abuse_trap) {
		violation.key = KD_KEY_MONITOR;
		violation.access = KD_INSTRUCTION;
		violation.target = "gate";
	} else if (kind == KD_TRAP_INVALID_OP && regs->ip == (ulong)kd_smash_trap) {
		violation.target = "stack:canary";
	} else if (kind == KD_TRAP_BAD_PAGE || kind == KD_TRAP_READER) {
		/* A fault at the bottom of the stack becomes a double fault. */
		asm volatile("mov %%cr2, %0" : "=r"(violation.address));
		if (!kd_is_off_stack(cur_domain, violation.address))
			return false;
		violation.target = "stack:guard page";
	} else {
		return false;
	}
	abandon(regs, cur_domain, &violation);
	return true;
}
