// SPDX-License-Identifier: GPL-2.0
/*
 * Questions about who called the code that faulted. They run inside the fault handler. No walk
 * passes an interrupt's entry: what was interrupted has no say in what the handler may do. Nor does
 * a compartment inherit its callers' privileges, even if its code is part of vmlinux.
 */
#include "pks/strict/level.h"
#include "state/in_force.h"
#include "state/loaded.h"
#include "text/patches.h"
#include "unwind/labels.h"
#include "unwind/walk.h"

struct caller {
	const char *start, *end;
	u32 privilege;
};

#define CALLER(start, end, privilege) { start, end, privilege },
static const struct caller callers[] = { KD_CALLERS(CALLER) };

struct walk {
	bool (*step)(struct walk *walk, ulong address);
	u32 wanted, frames;
	bool found, is_moved;
	enum kd_exit exit;
	const struct kd_sgt_gate *gate;
	ulong address;
	const struct kd_writer *writers;
};

/* Moved code counts as being at its original address. */
static bool consume(void *cookie, ulong address)
{
	struct walk *walk = cookie;
	ulong origin = kd_origin(address);

	walk->frames++;
	walk->is_moved = origin != address;
	return walk->step(walk, origin);
}

/* To any other domain, a compartment with software checks is code that runs with its rights. */
static const struct kd_sgt_module *module_for(const struct walk *walk, ulong address)
{
	const struct kd_sgt_module *module = kd_module_at(address);

	return module && kd_is_always_checked(module) && module->compartment != walk->wanted
		       ? NULL
		       : module;
}

static bool find_exit(struct walk *walk, ulong address)
{
	const struct kd_sgt_module *module = module_for(walk, address);
	const struct kd_sgt_gate *gate;

	/* A checked store is the module's own, though no gate leads to it. */
	if (kd_is_store_return(address))
		return false;
	/* An attached module's entry has left by a tail call. */
	if (address == (ulong)kd_entered_return) {
		walk->exit = KD_DIVERTED;
		return false;
	}
	/* An attached module's thread has returned, which it does through no gate. */
	if (in_thread_start(address))
		walk->exit = KD_BORROWED;
	if (!module)
		return !in_entry_text(address);
	/* The monitor has turned a store of the module's own into a call; see creds/rewrite.c. */
	if (module->compartment != walk->wanted || (walk->is_moved && !module->is_built_in))
		return false;
	gate = walk->gate = kd_gate_at(module, address);
	if (!gate || gate->kind == KD_GATE_ENTRY)
		walk->exit = walk->frames > 2 ? KD_DIVERTED : KD_DIVERTED_LEAF;
	else if (gate->kind == KD_GATE_BORROW)
		walk->exit = KD_BORROWED;
	return false;
}

static struct walk walk_to_exit(struct pt_regs *regs, struct kd_domain domain)
{
	struct walk walk = { .step = find_exit, .wanted = domain.number, .exit = KD_UNPRIVILEGED };

	if (kd_trusts_trace_of(domain) && !module_for(&walk, kd_origin(regs->ip)))
		arch_stack_walk(consume, &walk, current_task(), regs);
	return walk;
}

/* How did a compartment last leave its code? */
enum kd_exit kd_last_exit(struct pt_regs *regs, struct kd_domain domain)
{
	return walk_to_exit(regs, domain).exit;
}

/* The gate by which a compartment last left its code, or NULL. */
const struct kd_sgt_gate *kd_last_gate(struct pt_regs *regs, struct kd_domain domain)
{
	return walk_to_exit(regs, domain).gate;
}

static bool find_start(struct walk *walk, ulong address)
{
	walk->found = kd_module_at(address) || in_entry_text(address) || in_thread_start(address) ||
		      address == (ulong)kd_entered_return;
	if (!kd_in_monitor(address) && __module_address(address))
		walk->address = address;
	return !walk->found;
}

/* Does the stack trace end early in a module that is not isolated, and may have no ORC? */
bool kd_trace_breaks_off(struct pt_regs *regs)
{
	struct walk walk = { .step = find_start };

	arch_stack_walk(consume, &walk, current_task(), regs);
	return !walk.found && walk.address;
}

static bool find_privilege(struct walk *walk, ulong address)
{
	const union module *module;

	if (kd_module_at(address))
		return false;
	if (in_kernel_text(address)) {
		kd_for_each(caller, callers, callers + ARRAY_SIZE(callers))
			if (within(address, caller->start, caller->end))
				walk->found |= (caller->privilege & walk->wanted) != 0;
		return !walk->found && !in_entry_text(address);
	}
	/* A livepatch counts as the code it replaces: a reader of code, or a module's function. */
	module = __module_address(address);
	walk->found = module && is_livepatch(module);
	/* A read by any other module gets no privilege from that module's callers. */
	if (walk->wanted != KD_MAY_INTERPOSER)
		return module == &__this_module;
	walk->found |= is_ftrace_trampoline(address) || is_bpf_text_address(address);
	return !walk->found;
}

/* Is the fault the doing of a function that the plan gives this privilege? */
bool kd_is_called_by(struct pt_regs *regs, u32 privilege)
{
	struct walk walk = { .step = find_privilege, .wanted = privilege };

	arch_stack_walk(consume, &walk, current_task(), regs);
	return walk.found;
}

static bool find_writer(struct walk *walk, ulong address)
{
	const union module *module;

	kd_for_each(writer, walk->writers, walk->writers + walk->wanted)
		walk->found |= address - (ulong)_stext - writer->offset < writer->size;
	if (kd_module_at(address))
		return false;
	if (in_kernel_text(address))
		return !walk->found && !in_entry_text(address);
	/* Skip tracers and our own hooks. A livepatch may have replaced the writer. */
	module = __module_address(address);
	walk->found = module && kd_is_others_livepatch(module);
	return !walk->found && (!module || module == &__this_module);
}

/* Is one of `writers` the faulting function, or a caller of it with no module in between? */
bool kd_is_written_by(struct pt_regs *regs, const struct kd_writer *writers, u32 count)
{
	struct walk walk = { .step = find_writer, .wanted = count, .writers = writers };

	arch_stack_walk(consume, &walk, current_task(), regs);
	return walk.found;
}

/* The instruction may be in memset or the like, so the next frame counts too. */
static bool find_housekeeper(struct walk *walk, ulong address)
{
#define IS_IN(start, end) { start, end, 0 },
	static const struct caller housekeepers[] = { KD_HOUSEKEEPERS(IS_IN){} };

	walk->found = kd_in_monitor(address) && !kd_module_at(address);
	kd_for_each(function, housekeepers, housekeepers + ARRAY_SIZE(housekeepers))
		walk->found |= within(address, function->start, function->end);
	return !walk->found && !walk->wanted++;
}

/* Is this the slab allocator, RCU or the monitor, accessing its metadata inside an object? */
bool kd_is_housekeeping(struct pt_regs *regs)
{
	struct walk walk = { .step = find_housekeeper };

	arch_stack_walk(consume, &walk, current_task(), regs);
	return walk.found;
}

/* Interrupts off. */
static bool is_trusted(const union module *module)
{
	const struct kd_rules *rules = load_acquire(kd_rules);

	return module && rules && kd_policy_trusts(rules->policy, module->name);
}

static bool find_trusted(struct walk *walk, ulong address)
{
	if (kd_module_at(address))
		return false;
	if (in_kernel_text(address))
		return !in_entry_text(address);
	walk->found = is_trusted(__module_address(address));
	return !walk->found && kd_in_monitor(address);
}

/* Is the innermost module on the stack one that the policy trusts? */
bool kd_is_trusted_code(struct pt_regs *regs)
{
	struct walk walk = { .step = find_trusted };

	arch_stack_walk(consume, &walk, current_task(), regs);
	return walk.found;
}

static bool find_owner(struct walk *walk, ulong address)
{
	const struct kd_sgt_module *module = kd_module_at(address);

	walk->found = module && kd_owns(kd_compartment_of(module), walk->wanted);
	return !walk->found && !in_entry_text(address);
}

/* Is the compartment with this key among the callers? */
bool kd_is_called_from(struct pt_regs *regs, u32 key)
{
	struct walk walk = { .step = find_owner, .wanted = key };

	arch_stack_walk(consume, &walk, current_task(), regs);
	return walk.found;
}

static bool find_isolated(struct walk *walk, ulong address)
{
	const struct kd_sgt_module *module = kd_module_at(address);
	const struct kd_sgt_gate *gate = module ? kd_gate_at(module, address) : NULL;

	if (!module)
		return !in_entry_text(address);
	/* After a tail call, a gate is all that is left; its name still tells which function. */
	walk->address = address;
	return gate && gate->kind != KD_GATE_ENTRY;
}

static bool find_module(struct walk *walk, ulong address)
{
	if (kd_module_at(address))
		return find_isolated(walk, address);
	if (in_module_area(address) && !kd_in_monitor(address) && !walk->address)
		walk->address = address;
	return !walk->address && !in_entry_text(address);
}

/* The innermost address on the stack in any module or BPF program, or 0. */
ulong kd_module_caller(struct pt_regs *regs)
{
	struct walk walk = { .step = find_module };

	arch_stack_walk(consume, &walk, current_task(), regs);
	return walk.address;
}

/* The innermost address on the stack in an isolated module, or 0. */
ulong kd_isolated_caller(struct pt_regs *regs)
{
	struct walk walk = { .step = find_isolated };

	arch_stack_walk(consume, &walk, current_task(), regs);
	return walk.address;
}
