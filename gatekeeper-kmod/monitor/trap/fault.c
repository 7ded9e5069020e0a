// SPDX-License-Identifier: GPL-2.0
/*
 * Hand a key fault to its judge, and act on the verdict. Runs with the core's rights and interrupts
 * off, possibly inside an NMI.
 */
#include "pks/domain.h"
#include "state/loaded.h"
#include "unwind/walk.h"
#include "report/doubtful.h"
#include "report/observe.h"
#include "pgtable/sealed_tables/seal.h"
#include "judge/access.h"
#include "judge/judge.h"
#include "judge/strict/edge.h"
#include "creds/creds.h"
#include "trap/runaway.h"

extern char kd_call_trap[], kd_call_trap_end[];
static enum kd_outcome refuse_call(struct pt_regs *regs, struct kd_domain domain)
{
	const struct kd_rules *rules = load_acquire(kd_rules);
	bool audit = kd_is_auditing(rules);
	const struct kd_sgt_module *module = kd_module_at(regs->di);

	kd_report(&(struct kd_violation){
		.regs = regs,
		.domain = domain,
		.key = module ? kd_compartment_of(module)->key : KD_KEY_CODE,
		.address = regs->di,
		.subject = regs->di,
		.access = KD_CALL,
		.action = audit ? KD_LOGGED : kd_response(rules, domain),
	});
	regs->ax = audit ? KD_VERDICT_BORROW : KD_VERDICT_REFUSED;
	regs->ip = (ulong)kd_call_trap_end;
	return KD_RESUME;
}

/* A task that cannot be killed would run on with a made-up value, which is worse than the read. */
static bool would_use_fake_value(const struct kd_violation *violation, u64 cur_domain)
{
	return violation->key == KD_KEY_CODE && violation->access == KD_READ &&
	       !kd_is_strict(cur_domain) && kd_action_for(KD_KILL) != KD_KILLED;
}

/* A compartment with software checks has its caller's rights, so only the stack shows its writes.
 */
static void blame_checked_caller(struct kd_violation *violation)
{
	const struct kd_sgt_module *module = kd_module_at(kd_isolated_caller(violation->regs));

	if (module && kd_is_always_checked(module))
		violation->domain = kd_domain_of(module);
}

/* Judge a fault in the code of a compartment with software checks by that compartment's rights. */
static void take_checked_rights(struct kd_violation *violation)
{
	const struct kd_sgt_module *module = kd_module_at(kd_origin(violation->source));

	if (module && kd_is_always_checked(module)) {
		violation->domain = kd_domain_of(module);
		violation->rights = kd_rights_of(module);
	}
}

static enum kd_outcome refuse_access(struct kd_violation *violation, ulong error, u64 cur_domain)
{
	struct pt_regs *regs = violation->regs;
	struct pt_regs at_fault = *regs;
	const struct kd_rules *rules = load_acquire(kd_rules);
	bool may_be_retried = false;

	violation->regs = &at_fault;
	if (KD_SOFTWARE_COMPARTMENTS && violation->access == KD_WRITE)
		blame_checked_caller(violation);
	/* Audit lets through what stock would, and stock has no monitor to overwrite. */
	if (kd_is_auditing(rules) && violation->key != KD_KEY_MONITOR) {
		violation->action = KD_LOGGED;
		kd_report(violation);
		return KD_STEP;
	}

	violation->action = kd_response(rules, violation->domain);
	if (kd_access_fail(regs, error, violation->address)) {
		if (kd_is_overrun(violation))
			return KD_RESUME;
		/* A tracer's probe of an address is not the traced task's fault. */
		if (kd_is_core(violation->domain))
			violation->action = KD_BLOCKED;
	} else if (would_use_fake_value(violation, cur_domain)) {
		violation->action = KD_LOGGED;
		kd_report(violation);
		return KD_STEP;
	} else {
		may_be_retried = kd_access_drop(regs, violation->access);
	}
	kd_report(violation);
	return kd_after_refusal(regs, violation, cur_domain, may_be_retried);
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

/* The commonest fault, so tested first: a borrow gate's callee writes what the core may write. */
bool kd_is_plain_raise(const struct pt_regs *regs, u32 key, u64 cur_domain)
{
	const struct kd_sgt_gate *gate;

	if (KD_RIGHTS_CORE >> 2 * key & 3 || kd_is_strict(cur_domain) ||
	    !(gate = kd_raising_gate(regs, cur_domain)))
		return false;
	if (is_counting())
		count_raise(gate);
	return true;
}

static enum kd_outcome judge_code(struct kd_violation *violation, ulong error, u64 cur_domain)
{
	const struct kd_sgt_module *module = kd_module_at(kd_origin(violation->source));
	enum kd_verdict verdict;

	/* An entry that writes nothing runs with its caller's rights; blame its own module. */
	if (!KD_STRICT && module)
		violation->domain = kd_domain_of(module);
	verdict = kd_judge_access(violation, KD_TARGET_CODE, cur_domain);
	if (verdict == KD_REFUSE)
		return refuse_access(violation, error, cur_domain);
	if (verdict == KD_ALLOW)
		return KD_STEP;
	kd_note_doubtful(violation);
	return violation->is_hot && kd_page_open(violation->address, KD_KEY_CODE) ? KD_RESUME
										  : KD_STEP;
}

static enum kd_outcome judge_data(struct kd_violation *violation, ulong error, u64 cur_domain)
{
	enum kd_target target = KD_RIGHTS_CORE & KD_WRITE_DISABLE(violation->key)
					? KD_TARGET_FORBIDDEN
					: KD_TARGET_DATA;
	enum kd_verdict verdict = kd_judge_access(violation, target, cur_domain);

	if (verdict == KD_REFUSE)
		return refuse_access(violation, error, cur_domain);
	if (verdict == KD_ALLOW)
		return KD_STEP;
	if (verdict == KD_ALLOW_AS_CORE) {
		if (is_counting())
			count_raise(kd_last_gate(violation->regs, violation->domain));
		return KD_RAISE;
	}
	kd_note_doubtful(violation);
	if (violation->is_hot && kd_page_open(violation->address, violation->key))
		return KD_RESUME;
	return kd_key_at(violation->address) != KD_KEY_SEALED &&
			       kd_access_repeat(violation, violation->room)
		       ? KD_RESUME
		       : KD_STEP;
}

/* If tables are sealed, the value that an allowed write would store is judged too. */
static enum kd_outcome judge_table(struct kd_violation *violation, ulong error, u64 cur_domain)
{
	enum kd_verdict verdict = kd_judge_access(violation, KD_TARGET_PAGE_TABLE, cur_domain);
	bool is_done = false;

	violation->owner_name = KD_TABLES_OWNER;
	if (verdict == KD_ALLOW_AS_CORE)
		return KD_RAISE;
	if (verdict == KD_ALLOW) {
		if (!kd_pgtable_write(violation, &is_done))
			return refuse_access(violation, error, cur_domain);
		return is_done ? KD_RESUME : KD_STEP;
	}
	snprintf(violation->place, KD_TEXT_SIZE, "page table+0x%lx",
		 violation->address % PAGE_SIZE);
	if (verdict == KD_REFUSE)
		return refuse_access(violation, error, cur_domain);
	kd_note_doubtful(violation);
	return KD_STEP;
}

/* To a strict compartment a cred is part of the general heap too, for which it needs a grant. */
static enum kd_outcome judge_cred(struct kd_violation *violation, ulong error, u64 cur_domain)
{
	enum kd_cred_verdict verdict = kd_cred_write(violation, cur_domain);
	bool is_done = verdict == KD_CRED_DONE;

	if (verdict == KD_CRED_PERMITTED && kd_is_strict(cur_domain)) {
		violation->key = KD_KEY_HEAP;
		verdict =
			kd_strict_lets(violation, cur_domain, &is_done) ? verdict : KD_CRED_REFUSED;
	}
	if (verdict == KD_CRED_REFUSED)
		return refuse_access(violation, error, cur_domain);
	return is_done ? KD_RESUME : KD_STEP;
}

enum kd_outcome kd_judge_fault(struct pt_regs *regs, ulong error, ulong address, u32 key,
			       u64 cur_domain)
{
	char place[KD_TEXT_SIZE];
	struct kd_violation violation = {
		.regs = regs,
		.domain = kd_domain_with(cur_domain),
		.rights = cur_domain,
		.key = key,
		.source = regs->ip,
		.address = address,
		.place = place,
		.access = error & PF_WRITE ? KD_WRITE : KD_READ,
	};
	bool is_done = false;

	if (kd_origin(regs->ip) == (ulong)kd_call_trap)
		return refuse_call(regs, violation.domain);

	*place = 0;
	/* A single step would run whichever instruction a forged frame names. */
	if (kd_is_strict(cur_domain) && !(violation.size = kd_access_size(&violation)) &&
	    !kd_has_trusted_trace(cur_domain))
		return refuse_access(&violation, error, cur_domain);
	if (key == KD_KEY_TABLES && kd_is_table(address))
		return judge_table(&violation, error, cur_domain);
	if (kd_is_for_creds(key, address))
		return judge_cred(&violation, error, cur_domain);
	if (key == KD_KEY_SEALED) {
		if (!kd_is_compartment(cur_domain) && kd_seals_pass(regs, address))
			return KD_RESUME;
		if (kd_seals_refuse(&violation, cur_domain))
			return refuse_access(&violation, error, cur_domain);
		if ((key = violation.key) == KD_KEY_SEALED || !kd_is_compartment(cur_domain))
			return KD_STEP;
	}
	if (key == KD_KEY_CODE)
		return judge_code(&violation, error, cur_domain);
	if (KD_SOFTWARE_COMPARTMENTS && kd_is_private_key(key) && !kd_is_compartment(cur_domain))
		take_checked_rights(&violation);
	if (kd_is_private_key(key) ||
	    (kd_is_strict(cur_domain) && (key == KD_KEY_HEAP || key == KD_KEY_CORE))) {
		if (kd_strict_lets(&violation, cur_domain, &is_done))
			return is_done ? KD_RESUME : KD_STEP;
		return refuse_access(&violation, error, cur_domain);
	}
	return judge_data(&violation, error, cur_domain);
}
