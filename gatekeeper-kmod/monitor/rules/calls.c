// SPDX-License-Identifier: GPL-2.0
/* Judge a call that leaves a compartment. Runs with the compartment's rights, in any context. */
#include "tables/functions.h"
#include "pks/cpu.h"
#include "pks/domain.h"
#include "pks/paging.h"
#include "state/loaded.h"
#include "report/observe.h"
#include "judge/strict/edge.h"
#include "copies/copies.h"

static u32 classify_core_call(ulong offset)
{
	const u32 *bucket = &kd_function_buckets[offset >> KD_BUCKET_SHIFT];

	kd_for_each(row, &kd_functions[bucket[0]], &kd_functions[bucket[1]])
		if ((*row & ~KD_FUNCTION_IS_HELPER) == offset % (1 << KD_BUCKET_SHIFT))
			return *row & KD_FUNCTION_IS_HELPER ? KD_VERDICT_HELPER : KD_VERDICT_BORROW;
	return KD_VERDICT_REFUSED;
}

/* Code that the kernel has mapped apart from its modules, such as Hyper-V's hypercall page. */
static bool is_vmalloc_code(ulong target)
{
	ulong next;
	u64 entry = in_vmalloc_space(target) ? kd_walk(target, &next) : 0;

	return entry && !(entry & (PTE_NX | PTE_WRITABLE));
}

static u32 classify(ulong target, u32 rights)
{
	const struct kd_sgt_module *module;

	if (in_kernel_text(target))
		return classify_core_call(target - (ulong)_stext);
	module = kd_module_at(target);
	if (module && kd_rights_of(module) == rights)
		return KD_VERDICT_HELPER;
	if (module)
		return kd_is_entry(module, target) ? KD_VERDICT_BORROW : KD_VERDICT_REFUSED;
	/* A module in no compartment, or a BPF program, counts as the core. */
	if ((in_module_area(target) && !kd_in_monitor(target)) || is_vmalloc_code(target))
		return KD_VERDICT_BORROW;
	return KD_VERDICT_REFUSED;
}

/* Classify an indirect call by its target, as a KD_VERDICT_*. */
u32 kd_sort_call(ulong target)
{
	return classify(target, kd_this_cpu->cur_domain);
}

static bool may_call_through_pointer(const struct kd_rules *rules, const struct kd_sgt_module *from,
				     const struct kd_sgt_module *to, ulong target)
{
	const struct kd_compartment_policy *settings =
		&rules->policy->compartments[from->compartment];
	u32 rights = kd_rights_of(from);
	u32 into = to ? to->compartment : kd_core_number();

	if (into == from->compartment)
		return true;
	/* With its compartment's rights, the code goes on to kd_sort_call(), which refuses it. */
	if (classify(target, rights) == KD_VERDICT_REFUSED)
		return (u32)kd_this_cpu->cur_domain == rights;
	if (rules->counts)
		kd_observe_pointer_call(from, into);
	return !settings->is_restricted || kd_policy_lists(rules->policy, settings->reach, into) ||
	       kd_policy_lets_call(rules->policy, from->compartment, target);
}

/* The stack as kofferdam_ask in wrapper.S leaves it: saved registers, then the gate's two words. */
struct asked {
	ulong arguments[KD_REGISTER_ARGUMENTS];
	long result;
	ulong kept[2], gate_address, target;
	/* Only if a strict gate has just left its private stack. */
	struct kd_activation activation;
};

static bool is_refused(const struct kd_rules *rules, const struct kd_sgt_module *module,
		       const struct kd_sgt_gate *gate, ulong target, struct asked *asked)
{
	/* The callee will get the core's rights, and the caller may have skipped earlier checks. */
	bool is_vetted =
		kd_strict_is_on() && kd_has_strict_level(module) && gate->kind == KD_GATE_SWITCH;
	u32 number = gate->exit, rights = kd_rights_of(module);
	const struct kd_sgt_exit *exit = &kd_sgt.exits[number];
	struct kd_violation violation;
	long refusal = -EPERM;

	if (rules->counts)
		kd_observe_call(number);
	if (exit->is_indirect && kd_target_is_allowed(module, target))
		return false;
	if (exit->is_indirect) {
		const struct kd_sgt_module *callee = kd_module_at(target);

		if ((!is_vetted || classify(target, rights) == KD_VERDICT_BORROW) &&
		    may_call_through_pointer(rules, module, callee, target)) {
			if (!rules->counts)
				kd_target_allow(module, target);
			return false;
		}
		violation = (struct kd_violation){
			.key = callee ? kd_compartment_of(callee)->key : KD_KEY_CODE,
			.address = target,
		};
	} else {
		const struct kd_denial *denial = kd_policy_denial(rules->policy, number);

		if (!denial && is_vetted &&
		    !kd_strict_vets(rules, exit, asked->arguments, &asked->activation)) {
			asked->result = refusal;
			return true;
		}
		if (!denial)
			return false;
		violation = (struct kd_violation){
			.key = exit->key,
			.target = kd_sgt.pool + exit->name,
		};
		refusal = denial->result;
	}
	violation.domain = kd_domain_of(module);
	violation.subject = violation.address ?: number;
	violation.access = KD_CALL;
	violation.action = rules->audit ? KD_LOGGED : kd_response(rules, violation.domain);
	kd_report(&violation);
	if (!rules->audit)
		asked->result = refusal;
	return !rules->audit;
}

/* Must this call be refused? Called from a gate whose byte in kofferdam_watched is set. */
bool kd_call_is_refused(ulong gate_address, ulong target, struct asked *asked)
{
	ulong flags = irq_save();
	const struct kd_rules *rules = load_acquire(kd_rules);
	const struct kd_sgt_module *module = kd_module_at(gate_address);
	const struct kd_sgt_gate *gate = module ? kd_gate_at(module, gate_address) : NULL;
	bool refused = rules && gate && gate->kind != KD_GATE_ENTRY &&
		       is_refused(rules, module, gate, target, asked);

	irq_restore(flags);
	return refused;
}
