// SPDX-License-Identifier: GPL-2.0
/* Judge a key fault. Runs with the core's rights and interrupts off, possibly inside an NMI. */
#include "monitor.h"

extern char kd_call_trap[], kd_call_trap_end[], rewind_stack_and_make_dead[];
extern char kprobe_insn_slots[], kprobe_optinsn_slots[];
bool __is_insn_slot_addr(void *cache, ulong address);

/* A probed instruction runs from a copy, where the unwinder cannot tell whose it is. */
static bool is_probed(ulong ip __unused)
{
#if HAS__kprobe_insn_slots
	if (__is_insn_slot_addr(kprobe_insn_slots, ip))
		return true;
#endif
#if HAS__kprobe_optinsn_slots
	if (__is_insn_slot_addr(kprobe_optinsn_slots, ip))
		return true;
#endif
	return false;
}

/* Is this the kernel writing for its own reasons, though it has a compartment's rights? */
static bool is_kernels_own_write(struct pt_regs *regs)
{
	return (in_kernel_text(kd_origin(regs->ip)) && kd_access_is_named(regs)) ||
	       is_probed(regs->ip) || kd_is_called_by(regs, KD_MAY_INTERPOSER);
}

/* A strict compartment's callers are known from the kernel's stack, whatever its own says. */
static bool is_lent(const struct kd_violation *violation, u64 word)
{
	struct pt_regs regs = kd_is_strict(word) ? kd_callers_regs(kd_stack_of(word)->activation)
						 : *violation->regs;

	return violation->key >= KD_KEY_FIRST_COMPARTMENT &&
	       kd_is_lent(&regs, violation->address, violation->key);
}

/* A write to the core's data or another compartment's that is to be carried out all the same. */
static bool is_excused(const struct kd_violation *violation, u64 word, enum kd_exit exit)
{
	ulong last = violation->address + (violation->size ?: 1) - 1;

	return exit >= KD_DIVERTED ||
	       (kd_is_granted(word, violation->address, violation->key) &&
		kd_is_granted(word, last, violation->key)) ||
	       (kd_is_believed(word) && is_kernels_own_write(violation->regs)) ||
	       is_lent(violation, word);
}

bool kd_is_excused(const struct kd_violation *violation, u64 word)
{
	return is_excused(violation, word, kd_last_exit(violation->regs, word));
}

static enum kd_outcome refuse_call(struct pt_regs *regs, u32 rights)
{
	const struct kd_rules *rules = load_acquire(kd_rules);
	bool audit = kd_is_auditing(rules);
	const struct kd_sgt_module *module = kd_module_at(regs->di);

	kd_report(&(struct kd_violation){
		.regs = regs,
		.rights = rights,
		.key = module ? kd_compartment_of(module)->key : KD_KEY_CODE,
		.address = regs->di,
		.subject = regs->di,
		.access = KD_CALL,
		.action = audit ? KD_LOGGED : kd_response(rules, rights),
	});
	regs->ax = audit ? KD_VERDICT_BORROW : KD_VERDICT_REFUSED;
	regs->ip = (ulong)kd_call_trap_end;
	return KD_RESUME;
}

/* load_unaligned_zeropad() reads off the end of a string, into whatever page comes next. */
static bool is_overrun(const struct kd_violation *violation)
{
	return violation->access == KD_READ && violation->address % PAGE_SIZE == 0 &&
	       violation->address < (ulong)_stext;
}

/* Has this task been writing its way along a guard page? One run is followed at a time. */
static bool is_runaway(ulong address)
{
	static int pid __core_writes;
	static ulong first __core_writes;

	if (!kd_is_guard_page(address))
		return false;
	if (pid != current_task()->pid || (address ^ first) & PAGE_MASK) {
		pid = current_task()->pid;
		first = address;
	}
	return (address > first ? address - first : first - address) >= PAGE_SIZE / 2;
}

/* It would come out on the other side, which is worse than a mutex that is never released. */
static bool end_runaway(struct pt_regs *regs, const struct kd_violation *violation)
{
#if KD_REAL_TIME
	/* That is how its spin locks show. */
	if (current_task()->rcu_read_lock_nesting)
		return false;
#endif
	if (violation->action != KD_KILLED || !(regs->flags & X86_EFLAGS_IF) ||
	    preempt_count() & ~PREEMPT_NEED_RESCHED || !is_runaway(violation->address))
		return false;
	regs->di = SIGKILL;
	regs->ip = (ulong)rewind_stack_and_make_dead;
	return true;
}

static enum kd_outcome refuse_access(struct kd_violation *violation, ulong error)
{
	struct pt_regs *regs = violation->regs;
	struct pt_regs at_fault = *regs;
	const struct kd_rules *rules = load_acquire(kd_rules);

	violation->regs = &at_fault;
	/* Audit lets through what stock would, and stock has no monitor to overwrite. */
	if (kd_is_auditing(rules) && violation->key != KD_KEY_MONITOR) {
		violation->action = KD_LOGGED;
		kd_report(violation);
		return KD_STEP;
	}

	violation->action = kd_response(rules, violation->rights);
	if (!kd_access_fail(regs, error, violation->address)) {
		kd_access_drop(regs);
	} else if (is_overrun(violation)) {
		return KD_RESUME;
	} else if (!kd_is_compartment(violation->rights)) {
		/* A tracer's probe of some address is not the doing of the task that it traces. */
		violation->action = KD_BLOCKED;
	}
	kd_report(violation);
	return end_runaway(regs, violation) ? KD_RAISE : KD_RESUME;
}

static bool is_counting(void)
{
	const struct kd_rules *rules = load_acquire(kd_rules);

	return rules && rules->counts;
}

static void count_raise(const struct kd_sgt_gate *gate)
{
	if (gate && gate->kind == KD_GATE_BORROW)
		kd_observe_raise(gate->exit);
}

/* The usual fault, and so the first to be looked for: a callee writes what the core may. */
bool kd_is_plain_raise(const struct pt_regs *regs, u32 key, u64 word)
{
	const struct kd_sgt_gate *gate;

	if (KD_RIGHTS_CORE >> 2 * key & 3 || kd_is_strict(word) ||
	    !(gate = kd_lending_gate(regs, word)))
		return false;
	if (is_counting())
		count_raise(gate);
	return true;
}

/* No grant reaches a table. A compartment only has the kernel write one for it. */
static enum kd_outcome judge_table(struct kd_violation *violation, ulong error, u64 word)
{
	struct pt_regs *regs = violation->regs;
	bool is_done = false;

	violation->owner = KD_TABLES_OWNER;
	if (kd_is_compartment(word)) {
		enum kd_exit exit = kd_last_exit(regs, word);

		if (exit == KD_BORROWED && !kd_is_strict(word))
			return KD_RAISE;
		if (exit != KD_DIVERTED && !(kd_is_believed(word) && is_kernels_own_write(regs))) {
			snprintf(violation->place, KD_TEXT_SIZE, "page table+0x%lx",
				 violation->address % PAGE_SIZE);
			return refuse_access(violation, error);
		}
	}
#if KD_SEALS_TABLES
	if (!kd_table_write(violation, &is_done))
		return refuse_access(violation, error);
#endif
	return is_done ? KD_RESUME : KD_STEP;
}

#if KD_SEALS_CREDS
/* To a strict compartment a cred is part of the general heap too, for which it needs a grant. */
static enum kd_outcome judge_cred(struct kd_violation *violation, ulong error, u64 word)
{
	enum kd_cred_verdict verdict = kd_cred_write(violation, word);
	bool is_done = verdict == KD_CRED_DONE;

	if (verdict == KD_CRED_PERMITTED && kd_is_strict(word)) {
		violation->key = KD_KEY_HEAP;
		verdict = kd_strict_lets(violation, word, &is_done) ? verdict : KD_CRED_REFUSED;
	}
	if (verdict == KD_CRED_REFUSED)
		return refuse_access(violation, error);
	return is_done ? KD_RESUME : KD_STEP;
}
#endif

enum kd_outcome kd_judge_fault(struct pt_regs *regs, ulong error, ulong address, u32 key, u64 word)
{
	char place[KD_TEXT_SIZE];
	struct kd_violation violation = {
		.regs = regs,
		.rights = word,
		.key = key,
		.source = regs->ip,
		.address = address,
		.place = place,
		.access = error & PF_WRITE ? KD_WRITE : KD_READ,
	};
	bool is_done = false;

	if (kd_origin(regs->ip) == (ulong)kd_call_trap)
		return refuse_call(regs, word);

	*place = 0;
	/* The step would run whichever instruction a forged frame names. */
	if (kd_is_strict(word) && !(violation.size = kd_access_size(&violation)) &&
	    !kd_is_believed(word))
		return refuse_access(&violation, error);
	if (key == KD_KEY_TABLES && kd_is_table(address))
		return judge_table(&violation, error, word);
#if KD_SEALS_CREDS
	if (key == KD_KEY_SEALED && !kd_is_core_data(address))
		return judge_cred(&violation, error, word);
#endif
	if (key == KD_KEY_SEALED) {
		if (!kd_is_compartment(word) && kd_seals_pass(regs, address))
			return KD_RESUME;
		if (kd_seals_refuse(&violation, word))
			return refuse_access(&violation, error);
		if ((key = violation.key) == KD_KEY_SEALED || !kd_is_compartment(word))
			return KD_STEP;
	}
	if (key == KD_KEY_CODE) {
		const struct kd_sgt_module *module = kd_module_at(kd_origin(regs->ip));

		/* An entry that writes nothing has its caller's rights, but answers for itself. */
		if (!KD_STRICT && module)
			violation.rights = kd_compartment_of(module)->rights;
		if (kd_is_believed(word) &&
		    ((violation.access == KD_READ && kd_is_called_by(regs, KD_MAY_READER)) ||
		     kd_is_trusted_code(regs)))
			return KD_STEP;
	} else if (kd_is_private_key(key) ||
		   (kd_is_strict(word) && (key == KD_KEY_HEAP || key == KD_KEY_CORE))) {
		if (kd_strict_lets(&violation, word, &is_done))
			return is_done ? KD_RESUME : KD_STEP;
	} else if (!(KD_RIGHTS_CORE & KD_WRITE_DISABLE(key))) {
		enum kd_exit exit = kd_last_exit(regs, word);

		if (exit == KD_BORROWED && !kd_is_strict(word)) {
			if (is_counting())
				count_raise(kd_last_gate(regs, word));
			return KD_RAISE;
		}
		if (KD_STRICT && key >= KD_KEY_FIRST_COMPARTMENT && exit == KD_UNPRIVILEGED &&
		    kd_strict_admits(&violation))
			return KD_STEP;
		if (is_excused(&violation, word, exit))
			return KD_STEP;
	}
	return refuse_access(&violation, error);
}
