// SPDX-License-Identifier: GPL-2.0
/* Judge a key fault. Runs with the core's rights and interrupts off, possibly inside an NMI. */
#include "pks/domain.h"
#include "pks/vkeys/vkeys.h"
#include "state/loaded.h"
#include "report/doubtful.h"
#include "report/observe.h"
#include "pgtable/sealed_tables/seal.h"
#include "judge/access.h"
#include "judge/judge.h"
#include "judge/strict/edge.h"
#include "creds/creds.h"
#include "trap/runaway.h"

extern char kd_call_trap[], kd_call_trap_end[];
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

/* A task that cannot be killed would go on with a made-up value, which is worse than the read. */
static bool would_compute_on(const struct kd_violation *violation, u64 word)
{
	return violation->key == KD_KEY_CODE && violation->access == KD_READ &&
	       !kd_is_strict(word) && kd_action_for(KD_KILL) != KD_KILLED;
}

static enum kd_outcome refuse_access(struct kd_violation *violation, ulong error, u64 word)
{
	struct pt_regs *regs = violation->regs;
	struct pt_regs at_fault = *regs;
	const struct kd_rules *rules = load_acquire(kd_rules);
	bool may_be_retried = false;

	violation->regs = &at_fault;
	/* Audit lets through what stock would, and stock has no monitor to overwrite. */
	if (kd_is_auditing(rules) && violation->key != KD_KEY_MONITOR) {
		violation->action = KD_LOGGED;
		kd_report(violation);
		return KD_STEP;
	}

	violation->action = kd_response(rules, violation->rights);
	if (kd_access_fail(regs, error, violation->address)) {
		if (is_overrun(violation))
			return KD_RESUME;
		/* A tracer's probe of some address is not the doing of the task that it traces. */
		if (!kd_is_compartment(violation->rights))
			violation->action = KD_BLOCKED;
	} else if (would_compute_on(violation, word)) {
		violation->action = KD_LOGGED;
		kd_report(violation);
		return KD_STEP;
	} else {
		may_be_retried = kd_access_drop(regs, violation->access);
	}
	kd_report(violation);
	return kd_after_refusal(regs, violation, word, may_be_retried);
}

/* Is a module reading its own code? Assembly often keeps its constants there. */
static bool is_own_code(const struct kd_violation *violation)
{
	const union module *module = __module_address(violation->address);

	return module && module == __module_address(kd_module_caller(violation->regs));
}

static enum kd_outcome judge_code(struct kd_violation *violation, ulong error, u64 word)
{
	const struct kd_sgt_module *module = kd_module_at(kd_origin(violation->source));
	bool is_read = violation->access == KD_READ;

	/* An entry that writes nothing has its caller's rights, but answers for itself. */
	if (!KD_STRICT && module)
		violation->rights = kd_compartment_of(module)->rights;
	if (!kd_is_believed(word))
		return refuse_access(violation, error, word);
	if ((is_read && kd_is_called_by(violation->regs, KD_MAY_READER)) ||
	    kd_is_trusted_code(violation->regs))
		return KD_STEP;
	if (!is_read || (kd_refuses_doubtful(violation->rights) && !is_own_code(violation)))
		return refuse_access(violation, error, word);
	if (is_overrun(violation))
		return KD_STEP;
	kd_note_doubtful(violation);
	return violation->is_hot && kd_page_open(violation->address, KD_KEY_CODE) ? KD_RESUME
										  : KD_STEP;
}

/*
 * May the code be another's than the rights say? So it is in an entry that has no hook, and behind
 * a borrow gate that the unwinder cannot reach.
 */
static bool may_be_others(const struct kd_violation *violation)
{
	const struct kd_sgt_module *module = kd_module_at(kd_isolated_caller(violation->regs));

	return module ? kd_compartment_of(module)->rights != violation->rights
		      : kd_trace_breaks_off(violation->regs);
}

/* Is any byte of a store closed? `room` is what lies before the first that is, on this page. */
static bool hits_closed(const struct kd_violation *violation, ulong room)
{
	ulong size, next = (violation->address | ~PAGE_MASK) + 1, left = next - violation->address;

	if (room >= sizeof(u64) || !room)
		return !room;
	/* The size is exact only up to a word. */
	if ((size = kd_access_size(violation)) <= room || size > sizeof(u64))
		return false;
	/* The step has the core's rights, so the next page would not fault. */
	return room < left ||
	       (kd_holder_at(next) >= KD_KEY_CORE && kd_holder_at(next) != KD_KEY_SHARED &&
		kd_key_owner(kd_holder_at(next)) !=
			&kd_sgt.compartments[kd_rights_number(violation->rights)] &&
		kd_room_before_closed(next, kd_holder_at(next), size - left) < size - left);
}

/* A write to the core's data or another compartment's, which nothing grants. */
static enum kd_outcome judge_foreign(struct kd_violation *violation, ulong error, u64 word)
{
	ulong address = violation->address;
	ulong room =
		kd_room_before_closed(address, violation->key, PAGE_SIZE - address % PAGE_SIZE);

	if (kd_is_strict(word) || (hits_closed(violation, room) && !may_be_others(violation)) ||
	    !kd_allow_doubtful(violation))
		return kd_is_handed_over(violation, word) ? KD_STEP
							  : refuse_access(violation, error, word);
	if (violation->is_hot && kd_page_open(address, violation->key))
		return KD_RESUME;
	return kd_key_at(address) != KD_KEY_SEALED && kd_access_repeat(violation, room) ? KD_RESUME
											: KD_STEP;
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

static bool protects_others(u64 entry, u32 rights)
{
	return entry & PTE_PRESENT && !(entry & PTE_USER) && entry & KD_OUR_BITS &&
	       kd_key_owner(kd_holder_of(entry)) != &kd_sgt.compartments[kd_rights_number(rights)];
}

static bool links_table(u64 entry)
{
	return (entry & (PTE_PRESENT | PTE_LARGE)) == PTE_PRESENT &&
	       kd_mark_of(kd_entry_at((ulong)kd_table_of(entry)));
}

/*
 * Is a driver setting an entry that protects nobody else? It then calls set_pte() or its like, or
 * its imports give it entries and it changes one as the kernel's inline accessors do.
 */
static bool sets_own_entry(const struct kd_violation *violation, enum kd_exit exit)
{
	const struct kd_sgt_module *module = kd_module_at(kd_origin(violation->source));
	u64 entry = READ_ONCE(*(u64 *)(violation->address & -sizeof(u64)));

	if (KD_SEALS_TABLES || protects_others(entry, violation->rights))
		return false;
	return exit == KD_DIVERTED_LEAF || (module && module->sets_entries && !links_table(entry) &&
					    (kd_access_is_atomic(violation->regs) ||
					     (violation->address % sizeof(u64) == 0 &&
					      kd_access_size(violation) == sizeof(u64))));
}

/* No grant reaches a table. A compartment has the kernel write one for it, or sets one entry. */
static enum kd_outcome judge_table(struct kd_violation *violation, ulong error, u64 word)
{
	struct pt_regs *regs = violation->regs;
	bool is_done = false;

	violation->owner = KD_TABLES_OWNER;
	if (kd_is_compartment(word)) {
		enum kd_exit exit = kd_last_exit(regs, word);

		if (exit == KD_BORROWED && !kd_is_strict(word))
			return KD_RAISE;
		if (exit != KD_DIVERTED &&
		    !(kd_is_believed(word) && kd_is_kernels_own_write(regs))) {
			snprintf(violation->place, KD_TEXT_SIZE, "page table+0x%lx",
				 violation->address % PAGE_SIZE);
			return sets_own_entry(violation, exit) && kd_allow_doubtful(violation)
				       ? KD_STEP
				       : refuse_access(violation, error, word);
		}
	}
	if (!kd_table_write(violation, &is_done))
		return refuse_access(violation, error, word);
	return is_done ? KD_RESUME : KD_STEP;
}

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
		return refuse_access(violation, error, word);
	return is_done ? KD_RESUME : KD_STEP;
}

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
		return refuse_access(&violation, error, word);
	if (key == KD_KEY_TABLES && kd_is_table(address))
		return judge_table(&violation, error, word);
	if (kd_is_for_creds(key, address))
		return judge_cred(&violation, error, word);
	if (key == KD_KEY_SEALED) {
		if (!kd_is_compartment(word) && kd_seals_pass(regs, address))
			return KD_RESUME;
		if (kd_seals_refuse(&violation, word))
			return refuse_access(&violation, error, word);
		if ((key = violation.key) == KD_KEY_SEALED || !kd_is_compartment(word))
			return KD_STEP;
	}
	if (key == KD_KEY_CODE)
		return judge_code(&violation, error, word);
	if (kd_is_private_key(key) ||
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
		if (key >= KD_KEY_FIRST_COMPARTMENT && exit == KD_UNPRIVILEGED &&
		    kd_strict_admits(&violation))
			return KD_STEP;
		return kd_write_is_granted(&violation, word, exit)
			       ? KD_STEP
			       : judge_foreign(&violation, error, word);
	}
	return refuse_access(&violation, error, word);
}
