// SPDX-License-Identifier: GPL-2.0
/*
 * Send a module's functions to their copies. A redirect is a jump near the function's start, or a
 * breakpoint where there is no room for one. The rest of the old code stays as it is, so a task
 * that is in it goes on unchecked until it returns.
 */
#include "kernel/breakpoints.h"
#include "kernel/kprobes.h"
#include "kernel/sleepers.h"
#include "pks/filter.h"
#include "pks/rights.h"
#include "rewrite/rewrite.h"
#include "copies/copies.h"

ulong ftrace_location(ulong address);

static union notifier_block notifier __core_writes;
/* The module that kd_copy_fits() is looking at. */
static const struct kd_loaded *candidate;

static u8 *old_bytes(const struct kd_copy_descriptor *copy, const struct kd_copy_pair *redirect)
{
	return (u8 *)(kd_anchor_states(copy) + copy->anchors) +
	       BRANCH_SIZE * (redirect - kd_redirects(copy));
}

static void encode(u8 bytes[BRANCH_SIZE], const struct kd_copy_descriptor *copy,
		   const struct kd_copy_pair *redirect, ulong site)
{
	s32 distance = copy->text + redirect->copy - site - BRANCH_SIZE;

	*bytes = redirect->copy & KD_BY_BREAKPOINT ? OP_INT3 : OP_JMP;
	memcpy(bytes + 1, &distance, sizeof(distance));
}

/* Each redirect with its address, but for those in init code that has gone. */
#define for_each_redirect(redirect, site, loaded, copy)                                   \
	kd_for_each(redirect, kd_redirects(copy), kd_redirects(copy) + (copy)->redirects) \
		for (u8 *site = (u8 *)kd_address_of(loaded, redirect->original); site; site = NULL)

/* Runs in the breakpoint handler. */
static int follow_breakpoint(union notifier_block *block __unused, ulong event, void *data)
{
	struct pt_regs *regs = kd_breakpoint_regs(event, data);
	const struct kd_sgt_module *row = regs ? kd_module_at(regs->ip - 1) : NULL;
	const struct kd_copy_descriptor *copy = row ? kd_copy_in_use(row) : NULL;
	const struct kd_copy_pair *redirect =
		copy ? kd_redirect_before(copy, kd_loaded(row), regs->ip) : NULL;

	if (!redirect || !(redirect->copy & KD_BY_BREAKPOINT) ||
	    kd_address_of(kd_loaded(row), redirect->original) != regs->ip - 1)
		return NOTIFY_DONE;
	regs->ip = copy->text + (redirect->copy & ~KD_BY_BREAKPOINT);
	return NOTIFY_STOP;
}

static bool is_bypassed(const struct kd_copy_descriptor *copy, const struct kd_loaded *loaded,
			ulong address)
{
	return kd_is_in_old_code(copy, loaded, address) && ftrace_location(address) != address;
}

/* Would a kprobe at this address never be hit, because a copy runs in place of its function? */
bool kd_hides_probe(ulong address)
{
	ulong flags = irq_save();
	const struct kd_sgt_module *row = kd_module_at(address);
	const struct kd_copy_descriptor *copy = row ? kd_copy_in_use(row) : NULL;
	bool is_hidden = copy && is_bypassed(copy, kd_loaded(row), address);

	irq_restore(flags);
	return is_hidden;
}

static bool is_in_the_way(const union kprobe *probe)
{
	/* An optimised kprobe overwrites as much as a jump. */
	return is_bypassed(candidate->copy_descriptor, candidate, probe->addr) ||
	       (kd_redirect_within(candidate, probe->addr, probe->addr + BRANCH_SIZE) &&
		ftrace_location(probe->addr) != probe->addr);
}

/* Can a module be redirected? `loaded` names its copy. If so, the copy is held from now on. */
bool kd_copy_fits(const struct kd_sgt_module *row, const struct kd_loaded *loaded, char *refusal)
{
	struct kd_copy *copy = kd_copy_of(row);
	const union kprobe *probe;

	candidate = loaded;
	if (!copy->module || !(copy->is_held || try_module_get(copy->module))) {
		snprintf(refusal, KD_REFUSAL_SIZE, "the checked copy of %s is not loaded",
			 row->name);
		return false;
	}
	copy->original = loaded->text.start;
	store_release(copy->is_held, true);
	if ((probe = kd_find_probe(is_in_the_way)))
		snprintf(refusal, KD_REFUSAL_SIZE,
			 "the kprobe at %pS would be bypassed by the checked copy; remove it",
			 (void *)probe->addr);
	return !probe;
}

/* No CPU may be running the module, and no task be stopped inside a redirect. */
void kd_redirects_write(const struct kd_sgt_module *row)
{
	const struct kd_copy_descriptor *copy = kd_copy_in_use(row);
	u8 bytes[BRANCH_SIZE];

	for_each_redirect(redirect, site, kd_loaded(row), copy) {
		memcpy(old_bytes(copy, redirect), site, kd_redirect_size(redirect));
		encode(bytes, copy, redirect, (ulong)site);
		text_poke(site, bytes, kd_redirect_size(redirect));
	}
	kd_entry_gates_bypass(row);
}

/* All CPUs stopped. */
void kd_redirects_restore(const struct kd_sgt_module *row)
{
	const struct kd_copy_descriptor *copy = kd_copy_in_use(row);

	for_each_redirect(redirect, site, kd_loaded(row), copy)
		text_poke(site, old_bytes(copy, redirect), kd_redirect_size(redirect));
	kd_entry_gates_restore(row);
	kd_loaded_clear_copy(row);
}

static int restore_init(void *row)
{
	const struct kd_copy_descriptor *copy = kd_copy_in_use(row);

	for_each_redirect(redirect, site, kd_loaded(row), copy)
		if (redirect->original & KD_IN_INIT)
			text_poke(site, old_bytes(copy, redirect), kd_redirect_size(redirect));
	return 0;
}

/* The monitor is about to forget the init code, which asynchronous work may still run. */
void kd_redirects_restore_init(const struct kd_sgt_module *row)
{
	const struct kd_copy_descriptor *copy = kd_copy_in_use(row);

	if (!copy || !copy->redirects ||
	    !(kd_redirects(copy)[copy->redirects - 1].original & KD_IN_INIT))
		return;
	kd_lock_code();
	kd_patch_stopped(restore_init, (void *)row);
	kd_unlock_code();
}

/* Needs only kd_lock and text_mutex. */
void kd_redirects_status(const struct kd_sgt_module *row, struct kd_status *status)
{
	const struct kd_copy_descriptor *copy = kd_copy_in_use(row);
	u8 bytes[BRANCH_SIZE];

	for_each_redirect(redirect, site, kd_loaded(row), copy) {
		encode(bytes, copy, redirect, (ulong)site);
		status->changed_sites += memcmp(site, bytes, kd_redirect_size(redirect)) &&
					 !kd_patches_within(site, site + 1, KD_PATCH_REWRITE, 0);
		/* Looking from the jump's last byte leaves out a kprobe just before it. */
		status->probed_sites += kd_is_probed(site + BRANCH_SIZE - 1, 1);
	}
	kd_entry_gates_status(row, status);
}

/* No task can be in the module's copy any more, so that may be unloaded. */
void kd_copy_release(const struct kd_sgt_module *row)
{
	struct kd_copy *copy = kd_copy_of(row);

	if (!copy->is_held)
		return;
	kd_set(copy->is_held, false);
	module_put(copy->module);
}

/* Set up what any copy needs, unless that has been done. Call before keys go on. */
int kd_copies_start(const struct kd_sites *hooks, u32 milliseconds, char *refusal)
{
	int error = kd_has_copies ? 0
				  : kd_filter_allocate() ?: kd_sites_patch(hooks, milliseconds, refusal);

	if (error || kd_has_copies)
		return error;
	notifier.notifier_call = follow_breakpoint;
	notifier.priority = __INT_MAX__;
	register_die_notifier(&notifier);
	WRITE_ONCE(kd_has_copies, true);
	return 0;
}

/* Undo kd_copies_start(), once protection is off and no task is in a copy. */
int kd_copies_stop(const struct kd_sites *hooks)
{
	int error = kd_has_copies ? kd_sites_restore(hooks) : 0;

	if (error || !kd_has_copies)
		return error;
	kd_sleepers_await();
	kd_for_each(row, kd_sgt.modules, kd_sgt.modules_end)
		kd_copy_release(row);
	unregister_die_notifier(&notifier);
	WRITE_ONCE(kd_has_copies, false);
	return 0;
}
