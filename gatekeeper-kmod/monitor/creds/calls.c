// SPDX-License-Identifier: GPL-2.0
/*
 * Hooks for the kernel's functions that make, commit and free creds. Each is diverted here just
 * past its ftrace site, whoever calls it, and runs with the sealed key open. These may sleep.
 */
#include "state/loaded.h"
#include "unwind/walk.h"
#include "report/doubtful.h"
#include "report/violations.h"
#include "creds/creds.h"

#define TS_COMPAT 2
#define X32_BIT 0x40000000

#define BODY(name, offset) asm(".set body_" #name ", kd_moved + " #offset);
KD_CRED_BODIES(BODY)

union cred *body_prepare_creds(void);
union cred *body_prepare_kernel_cred(void *daemon);
union cred *body_cred_alloc_blank(void);
union cred *prepare_exec_creds(void);
int body_commit_creds(union cred *new);
int body_copy_creds(union task_struct *task, ulong flags);
void body_exit_creds(union task_struct *task);

#define OPENED(name)                                \
	long body_##name(long a, long b, long c);   \
	long kd_hook_##name(long a, long b, long c) \
	{                                           \
		u32 previous = kd_creds_open();     \
		long result = body_##name(a, b, c); \
		kd_creds_close(previous);           \
		return result;                      \
	}
KD_CRED_OPENED(OPENED)
OPENED(put_cred_rcu)

/*
 * Is the caller one of the kernel's own users of creds? A tracer may have replaced the return
 * address, and then only the unwinder can tell.
 */
static bool is_kernels_call(ulong from)
{
	const union module *module;
	ulong flags;
	bool found;

	if (kd_is_cred_caller(from))
		return true;
	module = kd_module_of(from);
	if (module && module != &__this_module && !is_livepatch(module))
		return false;
	flags = irq_save();
	found = kd_is_under_cred_caller();
	irq_restore(flags);
	return found;
}

/* The address of the calling module code, or 0. The return address may be a tracer's. */
static ulong maker_of(ulong from)
{
	const union module *module = kd_module_of(from);
	ulong flags, maker;

	if (kd_module_at(from) || (module && module != &__this_module))
		return from;
	flags = irq_save();
	maker = kd_calling_module(NULL);
	irq_restore(flags);
	return maker;
}

static union cred *mark_uncommitted(union cred *cred, u32 previous, ulong from)
{
	/* If the sealed key was open already, the caller is another of these hooks. */
	bool is_loose = cred && previous && !is_kernels_call(from);

	if (cred) {
		cred->owner = kd_token_of(current_task()) | (is_loose ? KD_UNCOMMITTED_LOOSE : 0);
		cred->maker = is_loose ? maker_of(from) : 0;
	}
	kd_creds_close(previous);
	return cred;
}

union cred *kd_hook_prepare_creds(void)
{
	u32 previous = kd_creds_open();

	return mark_uncommitted(body_prepare_creds(), previous, (ulong)__builtin_return_address(0));
}

union cred *kd_hook_prepare_kernel_cred(void *daemon)
{
	u32 previous = kd_creds_open();

	return mark_uncommitted(body_prepare_kernel_cred(daemon), previous,
				(ulong)__builtin_return_address(0));
}

union cred *kd_hook_prepare_exec_creds(void)
{
	u32 previous = kd_creds_open();

	return mark_uncommitted(prepare_exec_creds(), previous, (ulong)prepare_exec_creds);
}

/* A blank cred has no owner: a task hands it to its parent, to fill in under the next hook. */
union cred *kd_hook_cred_alloc_blank(void)
{
	u32 previous = kd_creds_open();
	union cred *cred = body_cred_alloc_blank();

	kd_creds_close(previous);
	return cred;
}

#if HAS__key_change_session_keyring
void body_key_change_session_keyring(void *work);

void kd_hook_key_change_session_keyring(void *work)
{
	union cred *cred = work - OFFSET__cred__rcu;
	u32 previous = kd_creds_open();

	cred->owner = kd_token_of(current_task());
	cred->maker = 0;
	body_key_change_session_keyring(work);
	kd_creds_close(previous);
}
#endif

/* The ABI's numbers for execve, the set*id family, setgroups, capset, prctl, unshare and setns. */
static bool is_meant_to_change_identity(void)
{
	static const u16 calls[] = { 59,  105, 106, 113, 114, 116, 117, 119, 122,
				     123, 126, 157, 272, 308, 322, 520, 545, 0 };
	static const u16 calls_32[] = { 11,  23,  46,  70,  71,	 81,  138, 139, 164,
					170, 172, 185, 203, 204, 206, 208, 210, 213,
					214, 215, 216, 310, 346, 358, 0 };
	const struct pt_regs *regs = kd_user_regs();
	u32 status = *(u32 *)(current_task()->bytes + OFFSET__task_struct__thread_info__status);

	for (const u16 *call = status & TS_COMPAT ? calls_32 : calls; *call; call++)
		if (*call == ((u32)regs->orig_ax & ~X32_BIT))
			return true;
	/* A task that has never been in user mode, such as a user mode helper, may too. */
	return !regs->cs;
}

static bool has_identity_of(const union cred *cred, const union cred *other)
{
#define IS_SAME(offset, size) !memcmp(cred->bytes + offset, other->bytes + offset, size) &&
	return KD_CRED_IDENTITY(IS_SAME) true;
}

/*
 * Why the current task must not commit `new`, or NULL. A keyring or a security module's label may
 * change in any system call, unlike the task's identity. Interrupts off.
 */
static const char *commit_refusal(union cred *new)
{
	bool is_uncommitted;

	if (!kd_is_genuine_cred(new))
		return "commit_creds: not a sealed cred";
	if ((new->owner & KD_UNCOMMITTED_FLAGS) == KD_UNCOMMITTED_LOOSE)
		return "commit_creds: a module's cred";
	is_uncommitted = new->owner & KD_UNCOMMITTED_EARLY || kd_is_own_uncommitted(new);
	if (is_uncommitted && is_meant_to_change_identity())
		return NULL;
	if (has_identity_of(new, kd_creds_of(current_task())->real_cred) &&
	    (is_uncommitted || kd_is_under_cred_caller()))
		return NULL;
	return is_uncommitted ? "commit_creds: not in a system call for that"
			      : "commit_creds: not the task's own uncommitted cred";
}

/*
 * Is `new` a live cred, and the caller a module that imports a function which commits creds? A tail
 * call leaves no frame of that module, so the module that prepared `new` or the present cred counts
 * too.
 */
static bool is_doubtful(union cred *new)
{
	union cred *old = kd_creds_of(current_task())->real_cred;
	ulong caller;

	if (!kd_is_genuine_cred(new) || READ_ONCE(*(kd_usage *)kd_usage_of(new)) <= 0)
		return false;
	if (new->owner & KD_UNCOMMITTED_LOOSE && kd_module_commits_creds(new->maker))
		return true;
	caller = kd_calling_module(NULL);
	return kd_module_commits_creds(caller ?: (ulong)old->maker);
}

static bool refuses(union cred *new, struct kd_row *row, ulong from)
{
	const struct kd_rules *rules = load_acquire(kd_rules);
	const struct kd_sgt_module *module;
	bool audit = kd_is_auditing(rules);
	struct kd_violation violation;
	const char *reason;

	if (row && kd_shadow_refuses(row, false))
		return true;
	if (!(reason = commit_refusal(new)) || kd_is_trusted_code(NULL))
		return false;
	module = kd_module_at(kd_isolated_caller(NULL));
	violation = (struct kd_violation){
		.domain = kd_domain_of(module),
		.owner_name = KD_CREDS_OWNER,
		.source = from,
		.address = (ulong)new,
		.target = reason,
		.access = KD_CALL,
	};
	if (is_doubtful(new) && kd_allow_doubtful(&violation))
		return false;
	violation.action = audit ? KD_LOGGED : kd_response(rules, violation.domain);
	kd_report(&violation);
	return !audit;
}

/* Mark the cred that a task has just been given as committed. Interrupts off. */
static void end_uncommitted(const union task_struct *task)
{
	union cred *cred = kd_creds_of(task)->real_cred;

	if (cred->owner && kd_is_genuine_cred(cred))
		cred->owner = 0;
}

/* A refused cred is not freed: the caller may not have had a reference to give. */
int kd_hook_commit_creds(union cred *new)
{
	const union task_struct *task = current_task();
	u32 previous = kd_creds_open();
	ulong flags = irq_save();
	int error = -EPERM;
	bool is_refused = READ_ONCE(kd_creds_sealed) &&
			  refuses(new, kd_row_of(task), (ulong)__builtin_return_address(0));

	kd_ref_cache_empty(kd_creds_of(task)->real_cred);
	irq_restore(flags);
	if (!is_refused)
		error = body_commit_creds(new);
	flags = irq_save();
	if (!is_refused && READ_ONCE(kd_creds_on)) {
		kd_shadow_record(task);
		end_uncommitted(task);
	}
	irq_restore(flags);
	kd_creds_close(previous);
	return error;
}

static void remove_row(const union task_struct *task)
{
	ulong flags = irq_save();
	struct kd_row *row = READ_ONCE(kd_creds_on) ? kd_row_of(task) : NULL;

	if (row)
		store_release(row->task, NULL);
	irq_restore(flags);
}

/* A child must not inherit a cred pointer that has been tampered with. */
static bool refuses_fork(void)
{
	ulong flags = irq_save();
	struct kd_row *row = READ_ONCE(kd_creds_on) ? kd_row_of(current_task()) : NULL;
	bool is_refused = row && kd_shadow_refuses(row, true);

	irq_restore(flags);
	return is_refused;
}

int kd_hook_copy_creds(union task_struct *task, ulong clone_flags)
{
	u32 previous = kd_creds_open();
	int error = refuses_fork() ? -EPERM : body_copy_creds(task, clone_flags);
	ulong flags = irq_save();

	if (!error && READ_ONCE(kd_creds_on)) {
		kd_row_add(task);
		end_uncommitted(task);
	}
	irq_restore(flags);
	kd_creds_close(previous);
	return error;
}

/* Any context but an NMI. */
void kd_hook_exit_creds(union task_struct *task)
{
	u32 previous = kd_creds_open();
	ulong flags = irq_save();

	remove_row(task);
	kd_ref_cache_empty(kd_creds_of(task)->real_cred);
	irq_restore(flags);
	body_exit_creds(task);
	kd_creds_close(previous);
}
