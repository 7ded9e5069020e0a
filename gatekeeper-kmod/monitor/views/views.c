// SPDX-License-Identifier: GPL-2.0
/*
 * Judge a confined task as it enters and leaves a function. This runs in any context and with any
 * rights, and with interrupts off for as long as it looks at the rules.
 */
#include "tables/functions.h"
#include "pks/cpu.h"
#include "pks/domain.h"
#include "state/loaded.h"
#include "events/ring.h"
#include "report/violations.h"
#include "views/views.h"

#define TS_COMPAT 0x0002
/* Below this stack offset, the monitor's or an interrupt's frames could reach the shadow stack. */
#define LOWEST_OFFSET (KD_VIEW_STATE_OFFSET + sizeof(struct kd_view_state) + 2048)
/* A flag in a shadow frame's offset: its function may tail-call a sensitive one. */
#define NAMES_SENSITIVE 1UL

_Static_assert(offsetof(struct kd_view_state, depth) + KD_VIEW_STATE_OFFSET == KD_VIEW_DEPTH,
	       "entry.S");

extern char kd_view_nothing[], return_to_handler[], arch_rethook_trampoline[];

/* A shadow stack from another epoch may have frames that no entry or return has cleared. */
u16 kd_view_epoch;

struct visit {
	const struct kd_rules *rules;
	const struct kd_policy *policy;
	const struct kd_program *program;
	u32 call, function;
};

const char *kd_views_check(const struct kd_policy *policy)
{
	ulong listed = KD_COUNT(policy, listed);

	if (KD_COUNT(policy, nodes) != KD_FUNCTIONS ||
	    KD_COUNT(policy, programs) > KD_MAX_PROGRAMS ||
	    KD_COUNT(policy, system_calls) != KD_SYSTEM_CALLS)
		return "its views are for another kernel";
	kd_for_each(node, policy->nodes, policy->nodes_end)
		if (!in_kernel_text((ulong)_stext + node->site) ||
		    !kd_rows_fit(node->targets, listed) || !kd_rows_fit(node->labels, listed))
			return "a function's row is out of range";
	kd_for_each(call, policy->system_calls, policy->system_calls_end)
		if (call->name[KD_CALL_NAME_SIZE - 1] || !kd_rows_fit(call->own, listed))
			return "a system call's row is out of range";
	kd_for_each(module, policy->modules, policy->modules_end)
		if (module->name[KD_NAME_SIZE - 1])
			return "a name has no end";
	kd_for_each(program, policy->programs, policy->programs_end) {
		if (program->name[KD_NAME_SIZE - 1] || program->cgroup[KD_MAX_PATH - 1] ||
		    program->tag <= KD_BYSTANDER || program->response > KD_PANIC ||
		    !kd_rows_fit(program->modules, KD_COUNT(policy, modules)) ||
		    !kd_rows_fit(program->callable, listed) ||
		    !kd_rows_fit(program->via_modules, listed))
			return "a program's row is out of range";
		kd_for_each(bitmap, program->bitmaps, program->bitmaps + KD_SYSTEM_CALLS)
			if (*bitmap >= KD_COUNT(policy, bitmaps))
				return "a view is out of range";
	}
	return NULL;
}

const struct kd_program *kd_program_tagged(const struct kd_policy *policy, u32 tag)
{
	kd_for_each(program, policy->programs, policy->programs_end)
		if (program->tag == tag)
			return program;
	return NULL;
}

/* The index of the view in force. Faults, signals and 32-bit calls share the last one. */
static u32 current_call(void)
{
	u32 number = kd_user_regs()->orig_ax;
	u32 status = *(u32 *)(current_task()->bytes + OFFSET__task_struct__thread_info__status);

	return number < KD_SYSTEM_CALLS && !(status & TS_COMPAT) ? number : KD_SYSTEM_CALLS - 1;
}

static bool begin_visit(struct visit *visit, const struct kd_view_state *view)
{
	if (!(visit->rules = load_acquire(kd_rules)))
		return false;
	visit->policy = visit->rules->policy;
	visit->program = kd_program_tagged(visit->policy, READ_ONCE(view->tag));
	visit->call = visit->program ? current_call() : 0;
	return visit->program;
}

static bool is_reached(const struct visit *visit)
{
	const u64 *words = visit->policy->bitmaps[visit->program->bitmaps[visit->call]].words;

	return words[visit->function / 64] >> visit->function % 64 & 1;
}

static bool is_among(const struct visit *visit, struct kd_rows list)
{
	return kd_policy_lists(visit->policy, list, visit->function);
}

static bool is_possible(const struct visit *visit)
{
	return visit->policy->nodes[visit->function].traits & KD_NODE_COMMON ||
	       is_among(visit, visit->policy->system_calls[visit->call].own) ||
	       is_among(visit, visit->program->via_modules);
}

/* Is this a tracer's or a wrapper's return trampoline, which keeps the real return address? */
static bool is_stand_in(ulong address)
{
#if HAS__return_to_handler
	if (address == (ulong)return_to_handler)
		return true;
#endif
#if HAS__arch_rethook_trampoline
	if (address == (ulong)arch_rethook_trampoline)
		return true;
#endif
	return in_module_area(address) &&
	       (kd_in_monitor(address)
			? !kd_module_at(address)
			: is_ftrace_trampoline(address) || is_bpf_text_address(address));
}

/* A sensitive function outside the profile may be called only directly, and only by vmlinux. */
static bool is_withheld(const struct visit *visit)
{
	return visit->policy->nodes[visit->function].traits & KD_NODE_SENSITIVE &&
	       !is_reached(visit);
}

/* May a listed module call the function? It must import it, or be able to hold a pointer to it. */
static bool module_may_call(const struct visit *visit, bool has_pointers)
{
	const struct kd_node *callee = &visit->policy->nodes[visit->function];

	return !is_withheld(visit) && ((has_pointers && callee->labels.count) ||
				       is_among(visit, visit->program->callable));
}

static bool kernel_may_call(const struct visit *visit, ulong from)
{
	const struct kd_policy *policy = visit->policy;
	const struct kd_node *caller = &policy->nodes[kd_function_at(from - 1)];
	const struct kd_node *callee = &policy->nodes[visit->function];

	if (callee->traits & KD_NODE_PATCHED_IN || is_among(visit, caller->targets))
		return true;
	if (is_withheld(visit))
		return false;
	kd_for_each_row(label, policy->listed, callee->labels)
		if (kd_policy_lists(policy, caller->targets, *label))
			return true;
	/* The caller may have called a module, which tail-called the function. */
	return caller->traits & KD_NODE_CALLS_POINTERS && module_may_call(visit, false);
}

static bool lists_module(const struct visit *visit, const char *name)
{
	kd_for_each_row(module, visit->policy->modules, visit->program->modules)
		if (!strcmp(module->name, name))
			return true;
	return false;
}

/* NULL for a livepatch, which calls whatever the kernel does, and for code in no module. */
static const char *module_name_at(ulong address)
{
	const struct kd_sgt_module *isolated = kd_module_at(address);
	const union module *module = isolated ? NULL : kd_module_of(address);

	if (isolated)
		return isolated->is_built_in ? NULL : isolated->name;
	return module && module != &__this_module && !is_livepatch(module) ? module->name : NULL;
}

static bool may_call(const struct visit *visit, ulong from)
{
	const char *name;

	if (in_kernel_text(from - 1))
		return kernel_may_call(visit, from) || is_stand_in(from);
	if (!in_module_area(from))
		return false;
	if (!(name = module_name_at(from)))
		return true;
	if (visit->rules->audit)
		kd_profile_module(visit->program, name);
	return lists_module(visit, name) && module_may_call(visit, true);
}

/* Report a violation. Returns whether the call or return is to be refused. */
static bool report(const struct visit *visit, enum kd_access access, ulong source, ulong target)
{
	bool audit = visit->rules->audit;

	/* Until a program has a profile, an audit only records one. */
	if (kd_is_reporting() || (audit && !visit->program->has_profile))
		return false;
	kd_report(&(struct kd_violation){
		.domain = kd_is_armed() ? kd_domain_with(kd_this_cpu->cur_domain) : KD_CORE_DOMAIN,
		.key = KD_KEY_CODE,
		.source = source,
		.address = target,
		.subject = target,
		.owner_name = visit->program->name,
		.callee = visit->policy->system_calls[visit->call].name,
		.access = access,
		.action = audit ? KD_LOGGED : kd_action_for(visit->program->response),
	});
	return !audit;
}

/* Drop the shadow frames below `offset`: they have returned through an unchecked function. */
static void unwind_to(struct kd_view_state *view, ulong offset)
{
	u16 epoch = READ_ONCE(kd_view_epoch);
	u32 depth = view->epoch == epoch && view->depth <= KD_SHADOW_FRAMES ? view->depth : 0;

	while (depth && view->offsets[depth - 1] < offset)
		depth--;
	view->depth = depth;
	view->epoch = epoch;
}

/* Pop the shadow frame at this stack offset. Returns its return address, or 0 if there is none. */
static ulong pop(struct kd_view_state *view, ulong offset)
{
	unwind_to(view, offset);
	if (!view->depth || (view->offsets[view->depth - 1] & ~NAMES_SENSITIVE) != offset)
		return 0;
	return (long)view->addresses[--view->depth];
}

static ulong judge_entry(struct kd_view_state *view, ulong site, ulong *top, ulong from)
{
	ulong offset = (ulong)top - ((ulong)view - KD_VIEW_STATE_OFFSET);
	struct visit visit = { .function = kd_function_at(site) };
	bool is_confined = begin_visit(&visit, view), is_hardened, is_tail_call, is_named;
	enum kd_access wrong = KD_NOTICE;
	u32 traits;

	if (visit.rules && visit.rules->audit)
		kd_profile_count(visit.function);
	/* Interrupts have stacks of their own, unless they come from user mode. */
	if (offset >= KD_THREAD_SIZE)
		return 0;
	/* After a tail call, the caller's shadow frame is still there. */
	is_tail_call = pop(view, offset) == *top && *top;
	if (!is_confined || preempt_count() & PREEMPT_NOT_TASK)
		return 0;
	traits = visit.policy->nodes[visit.function].traits;
	is_named = is_tail_call && traits & KD_NODE_SENSITIVE &&
		   view->offsets[view->depth] & NAMES_SENSITIVE;
	is_hardened = is_tail_call || view->depth || traits & KD_NODE_JUMPS_TO_SENSITIVE;
	if (visit.rules->audit) {
		kd_profile_reach(visit.program, visit.call, visit.function);
		/* Record the calling module in the profile, whatever its callee is. */
		if (in_module_area(from))
			may_call(&visit, from);
	}
	if (!is_reached(&visit)) {
		is_hardened = true;
		wrong = is_possible(&visit) ? wrong : KD_UNREACHABLE;
	}
	if (!is_hardened)
		return 0;
	if (wrong == KD_NOTICE && !is_named && !may_call(&visit, from))
		wrong = KD_STRAY_CALL;
	if (wrong != KD_NOTICE && report(&visit, wrong, from, site))
		return (ulong)(traits & KD_NODE_RETURNS_ERRORS ? kd_view_refusal : kd_view_nothing);
	if (view->depth < KD_SHADOW_FRAMES && offset >= LOWEST_OFFSET && *top == (ulong)(s32)*top) {
		view->offsets[view->depth] =
			offset | (traits & KD_NODE_JUMPS_TO_SENSITIVE ? NAMES_SENSITIVE : 0);
		view->addresses[view->depth++] = *top;
	}
	return 0;
}

/*
 * Judge a function's entry. `top` holds the return address, which is `from` unless a tracer has
 * just replaced it. Returns the code to run instead of the function, or 0.
 */
ulong kd_view_enter(ulong site, ulong *top, ulong from)
{
	struct kd_view_state *view = kd_view_state_of(current_task());
	ulong flags, instead;

	if (READ_ONCE(view->is_inside))
		return 0;
	flags = irq_save();
	WRITE_ONCE(view->is_inside, true);
	barrier();
	instead = judge_entry(view, site, top, from);
	barrier();
	WRITE_ONCE(view->is_inside, false);
	irq_restore(flags);
	return instead;
}

void kd_view_leave(ulong *top)
{
	struct kd_view_state *view = kd_view_state_of(current_task());
	ulong offset = (ulong)top - ((ulong)view - KD_VIEW_STATE_OFFSET), flags, expected;
	struct visit visit;

	if (READ_ONCE(view->is_inside) || offset >= KD_THREAD_SIZE)
		return;
	flags = irq_save();
	WRITE_ONCE(view->is_inside, true);
	barrier();
	expected = pop(view, offset);
	if (expected && expected != *top && !is_stand_in(*top) && !is_stand_in(expected) &&
	    begin_visit(&visit, view) && report(&visit, KD_STRAY_RETURN, expected, *top))
		*top = expected;
	barrier();
	WRITE_ONCE(view->is_inside, false);
	irq_restore(flags);
}
