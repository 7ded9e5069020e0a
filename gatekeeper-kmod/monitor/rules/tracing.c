// SPDX-License-Identifier: GPL-2.0
/*
 * Make hooked functions go to wrapper.S first. An ftrace site with no other user calls the wrapper.
 * At a shared site, our callback requests it in the way of an ftrace direct call. That leaves the
 * instruction pointer to livepatches and the like, and the wrapper goes on to wherever they point
 * it. ftrace and kprobes allocate, and so may run any module's shrinker: none of this has the
 * monitor's rights.
 */
#include "kernel/kprobes.h"
#include "state/copies.h"
#include "state/state.h"
#include "text/patches.h"
#include "unwind/call.h"
#include "unwind/labels.h"
#include "rules/rules.h"
#include "rules/tracing.h"

#define FTRACE_OPS_FL_SAVE_REGS (1 << 2)
/* kernel.ftrace_enabled cannot be cleared while such an ops is registered. */
#define FTRACE_OPS_FL_PERMANENT (1 << 16)
/* A direct call's address is marked if it is to be jumped to: it is odd, or lacks its top bit. */
#if KD_ODD_MEANS_JUMP
#define UNMARKED(address) ((address) & ~1UL)
#else
#define UNMARKED(address) ((address) | 1UL << 63)
#endif

extern char ftrace_caller[], ftrace_regs_caller[], arch_rethook_trampoline[];
extern union ftrace_ops *ftrace_ops_list, ftrace_list_end;
extern int ftrace_disabled;

ulong ftrace_location(ulong address);
ulong ftrace_find_rec_direct(ulong site);
int ftrace_set_filter_ip(union ftrace_ops *ops, ulong site, int remove, int reset);
int unregister_ftrace_function(union ftrace_ops *ops);
int register_kprobe(union kprobe *probe);
void unregister_kprobe(union kprobe *probe);

static union ftrace_ops ops __core_writes;
/* Room for the kprobes of both the old and the new rules. A free one has no address. */
static union kprobe probes[2 * KD_MAX_PROBED] __core_writes;
/* The ftrace filter, with room for old and new rules. `ops` is registered if it is not empty. */
static ulong sites[KD_ENTRIES + 2 * KD_MAX_FUNCTIONS] __core_writes;
static u32 traced __core_writes;
static bool filter_is_stale __core_writes;
static const union task_struct *prober __core_writes;

/* Any context. This is ftrace's last callback, so any BPF trampoline is in orig_ax already. */
static void on_shared_site(ulong site, ulong parent __unused, union ftrace_ops *own __unused,
			   struct pt_regs *regs)
{
	/* While a site is being changed, it can lead to a caller that saves fewer registers. */
	if (!regs || !regs->cs)
		return;
	if (regs->orig_ax && regs->orig_ax != UNMARKED(regs->orig_ax)) {
		regs->ip = UNMARKED(regs->orig_ax);
		regs->orig_ax = 0;
	}
	regs->r10 = (u32)(site + BRANCH_SIZE) | regs->orig_ax << 32;
	regs->orig_ax = (ulong)kd_from_ftrace;
}

/* A kretprobe that came after our probe runs before it, and has replaced the return address. */
static bool may_be_wrapper(ulong return_address)
{
#if HAS__arch_rethook_trampoline
	if (return_address == (ulong)arch_rethook_trampoline)
		return true;
#endif
	return return_address == (ulong)kd_wrapped_return ||
	       return_address == (ulong)kd_entered_return ||
	       return_address == (ulong)kd_wide_return;
}

/* Is this the frame of a wrapper that has judged the call already? It is let past only once. */
static bool lets_past(ulong *frame, ulong key)
{
	struct kd_call *call = (struct kd_call *)frame, *waiting;

	if (copy_from_kernel_nofault(&waiting, &call->at_probe, sizeof(waiting)) ||
	    waiting != call || call->key != key)
		return false;
	call->at_probe = NULL;
	return true;
}

/* Runs in the breakpoint handler, which leaves room below the stack to emulate a call. */
static int on_probe(union kprobe *probe, struct pt_regs *regs)
{
	ulong *top = (ulong *)regs->sp;

	if (may_be_wrapper(*top) && (lets_past(top + 1, probe->addr) ||
				     lets_past(top + 1 + KD_VARIADIC_SLOTS + 1, probe->addr)))
		return false;
	if (!kd_hook_at(load_acquire(kd_rules), probe->addr))
		return false;
	top[-1] = probe->addr;
	regs->sp -= sizeof(*top);
	regs->ip = (ulong)kd_from_site;
	return true;
}

/* A post_handler keeps a probe a breakpoint; an optimised one could not divert the function. */
static void after_probe(union kprobe *probe __unused, struct pt_regs *regs __unused,
			ulong flags __unused)
{
}

/* Where an ftrace site leads, or 0. */
static ulong callee_of(ulong key)
{
	u8 opcode = *(u8 *)(key - BRANCH_SIZE);

	return opcode == OP_CALL || opcode == OP_JMP ? key + ((s32 *)key)[-1] : 0;
}

static bool is_ftraces(ulong callee, ulong site __unused)
{
#if HAS__ftrace_find_rec_direct
	if (callee && callee == UNMARKED(ftrace_find_rec_direct(site)))
		return true;
#endif
	return kd_is_view_hook(callee) || callee == (ulong)kd_from_site ||
	       callee == (ulong)ftrace_caller || callee == (ulong)ftrace_regs_caller ||
	       is_ftrace_trampoline(callee);
}

/* Is this a 5-byte nop? Some kernels choose the second form on AMD's CPUs. */
static bool is_nop(const void *site)
{
	return !memcmp(site, "\x0f\x1f\x44\0\0", BRANCH_SIZE) ||
	       !memcmp(site, "\x66\x66\x66\x66\x90", BRANCH_SIZE);
}

/* ftrace shuts down for good if it is to change a site that holds what it does not expect. */
bool kd_site_is_overwritten(ulong site)
{
	bool overwritten;

	/* The lock also keeps a site that ftrace knows from being freed. */
	mutex_lock(&ftrace_lock);
	overwritten = ftrace_location(site) == site && !is_nop((void *)site) &&
		      !is_ftraces(callee_of(site + BRANCH_SIZE), site);
	mutex_unlock(&ftrace_lock);
	return overwritten;
}

bool kd_can_hook(ulong key, bool probed)
{
	const struct kd_sgt_module *row = kd_module_at(key);
	ulong site = key - BRANCH_SIZE;

	/* A kprobe on one of our patches would keep the patch from being undone. */
	if (probed)
		return !kd_patches_within((u8 *)key, (u8 *)key + BRANCH_SIZE, 0, 0) &&
		       !kd_attached_within(key,
					   key + (row && kd_copy_in_use(row) ? 1 : BRANCH_SIZE));
	return ftrace_location(site) == site && !kd_site_is_overwritten(site);
}

/* This and kd_is_hooked() read the live code, not our records. */
bool kd_site_leads_to(ulong key, const void *trampoline)
{
	ulong callee;

	mutex_lock(&ftrace_lock);
	callee = callee_of(key);
	mutex_unlock(&ftrace_lock);
	return callee == (ulong)trampoline ||
	       (callee == (ulong)ftrace_regs_caller && !READ_ONCE(ftrace_disabled));
}

bool kd_is_hooked(const struct kd_hook *hook)
{
	return kd_hook_is_probed(hook) ? *(u8 *)hook->key == OP_INT3
				       : kd_site_leads_to(hook->key, kd_from_site);
}

/* A site that no other ops has calls the trampoline, if there is one, and not the callback. */
void kd_ops_init(union ftrace_ops *own,
		 void (*callback)(ulong, ulong, union ftrace_ops *, struct pt_regs *),
		 const void *trampoline)
{
	memset(own, 0, sizeof(*own));
	own->func = callback;
	own->flags = FTRACE_OPS_FL_SAVE_REGS | FTRACE_OPS_FL_PERMANENT;
	own->trampoline = (ulong)trampoline;
}

/* All CPUs stopped, so only an NMI can be walking the list; at worst it ends early, once. */
static int move_to_end(void *data)
{
	union ftrace_ops **link = &ftrace_ops_list, *own = data;

	while (*link != own)
		link = &(*link)->next;
	store_release(*link, own->next);
	while (*link != &ftrace_list_end)
		link = &(*link)->next;
	store_release(own->next, &ftrace_list_end);
	store_release(*link, own);
	return 0;
}

/*
 * Only one direct call can be asked for, and the last callback wins. ftrace adds to the head of
 * its list, so from the end ours is never overruled, and can pass on what another has asked for.
 */
int kd_ops_register(union ftrace_ops *own)
{
	int error = register_ftrace_function(own);

	mutex_lock(&ftrace_lock);
	cpus_read_lock();
	if (!error && own->next != &ftrace_list_end)
		stop_machine_cpuslocked(move_to_end, own, NULL);
	cpus_read_unlock();
	mutex_unlock(&ftrace_lock);
	return error;
}

/* Once ftrace has shut down, this fails, and any of the sites may call us until a reboot. */
bool kd_ops_unregister(union ftrace_ops *own)
{
	if (unregister_ftrace_function(own) || READ_ONCE(ftrace_disabled))
		return false;
	ftrace_free_filter(own);
	return true;
}

static bool is_traced(ulong site)
{
	kd_for_each(each, sites, sites + traced)
		if (*each == site)
			return true;
	return false;
}

/* Add sites to the filter, all or nothing, even where ftrace takes one site at a time. */
static int add_to_filter(ulong *added, u32 count)
{
#if HAS__ftrace_set_filter_ips
	return ftrace_set_filter_ips(&ops, added, count, false, false);
#else
	for (u32 done = 0; done < count; done++) {
		int error = ftrace_set_filter_ip(&ops, added[done], false, false);

		while (error && done)
			ftrace_set_filter_ip(&ops, added[--done], true, false);
		if (error)
			return error;
	}
	return 0;
#endif
}

/* Cut the filter down to the first `count` of `sites`. Those to remove follow them in the array. */
static int cut_filter(u32 count)
{
#if HAS__ftrace_set_filter_ips
	return ftrace_set_filter_ips(&ops, sites, count, false, true);
#else
	kd_for_each(site, sites + count, sites + traced)
		ftrace_set_filter_ip(&ops, *site, true, false);
	return 0;
#endif
}

static int add_sites(const struct kd_rules *rules)
{
	u32 count = 0;
	int error;

	kd_for_each_hook(hook, rules) {
		if (kd_hook_is_probed(hook) || is_traced(hook->key - BRANCH_SIZE))
			continue;
		if (traced + count == ARRAY_SIZE(sites))
			return -ENOMEM;
		sites[traced + count++] = hook->key - BRANCH_SIZE;
	}
	if (!count)
		return 0;
	if (!traced)
		kd_ops_init(&ops, on_shared_site, kd_from_site);
	error = add_to_filter(sites + traced, count);
	if (!error && !traced)
		error = kd_ops_register(&ops);
	if (!error)
		traced += count;
	else if (!traced)
		ftrace_free_filter(&ops);
	filter_is_stale |= error && traced;
	return error;
}

static int add_probe(ulong address)
{
	union kprobe *probe = NULL;
	int error;

	kd_for_each(each, probes, probes + ARRAY_SIZE(probes))
		if (!each->addr)
			probe = each;
	if (!probe)
		return -ENOMEM;
	probe->addr = address;
	probe->pre_handler = on_probe;
	probe->post_handler = after_probe;
	WRITE_ONCE(prober, current_task());
	if ((error = register_kprobe(probe)))
		memset(probe, 0, sizeof(*probe));
	WRITE_ONCE(prober, NULL);
	return error;
}

/* Is the probe that this task is registering ours? */
bool kd_is_probing(void)
{
	return READ_ONCE(prober) == current_task();
}

/* Hook what only `new` needs. Whether or not that works, kd_trace_only() must follow. */
int kd_trace_more(const struct kd_rules *old, const struct kd_rules *new, char *refusal)
{
	int error = add_sites(new);

	if (error) {
		snprintf(refusal, KD_REFUSAL_SIZE,
			 "ftrace refuses the hooks (error %d); is kernel.ftrace_enabled 1?",
			 -error);
		return -EBUSY;
	}
	kd_for_each_hook(hook, new) {
		if (!kd_hook_is_probed(hook) || kd_hook_at(old, hook->key))
			continue;
		if ((error = add_probe(hook->key))) {
			snprintf(refusal, KD_REFUSAL_SIZE,
				 "%s has no ftrace site, and kprobes refuses it (error %d)",
				 hook->function->name, -error);
			return -EBUSY;
		}
	}
	return 0;
}

/*
 * Unhook all that these rules, which may be NULL, do not need, as far as ftrace can. A site too
 * many costs only time: the wrapper finds no hook for it.
 */
void kd_trace_only(const struct kd_rules *rules)
{
	u32 count = 0;

	kd_for_each(probe, probes, probes + ARRAY_SIZE(probes))
		if (probe->addr && !kd_hook_at(rules, probe->addr)) {
			unregister_kprobe(probe);
			memset(probe, 0, sizeof(*probe));
		}
	kd_for_each(site, sites, sites + traced)
		if (kd_hook_at(rules, *site + BRANCH_SIZE) || kd_site_is_overwritten(*site)) {
			ulong kept = *site;

			*site = sites[count];
			sites[count++] = kept;
		}
	if (count && (count != traced || filter_is_stale))
		filter_is_stale = cut_filter(count);
	/* An empty filter would mean every function. */
	if (traced && !count) {
		if (!kd_ops_unregister(&ops))
			return;
		filter_is_stale = false;
	}
	traced = count;
}

/* With no rules in force: how many ftrace sites may still lead to the gatekeeper. */
u32 kd_stuck_sites(void)
{
	return traced;
}

/* kprobes steps over a probe that is hit while the CPU is in the handler of another. */
ulong kd_unjudged_calls(void)
{
	ulong count = 0;

	kd_for_each(probe, probes, probes + ARRAY_SIZE(probes))
		count += READ_ONCE(probe->nmissed);
	return count;
}
