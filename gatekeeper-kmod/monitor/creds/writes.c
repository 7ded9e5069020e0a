// SPDX-License-Identifier: GPL-2.0
/* Judge a write to a cred: a fault, or a store in vmlinux that was patched into a call. */
#include "x86/stores.h"
#include "pks/cpu.h"
#include "pks/pages.h"
#include "pks/strict/level.h"
#include "text/patches.h"
#include "unwind/walk.h"
#include "report/doubtful.h"
#include "judge/access.h"
#include "creds/creds.h"

#define COUNTING                                                                          \
	(1 << KD_STORE_ADD | 1 << KD_STORE_INC | 1 << KD_STORE_XADD | 1 << KD_STORE_SUB | \
	 1 << KD_STORE_DEC | 1 << KD_STORE_CMPXCHG)

#define WRITER(offset, size) { offset, size },
static const struct kd_writer makers[] = { KD_CRED_MAKERS(WRITER) };
static const struct kd_writer writers[] = { KD_CRED_MAKERS(WRITER) KD_CRED_WRITERS(WRITER) };

#define CALLERS (writers + ARRAY_SIZE(makers))
#define CALLER_COUNT (ARRAY_SIZE(writers) - ARRAY_SIZE(makers))

bool kd_is_cred_caller(ulong address)
{
	kd_for_each(writer, CALLERS, CALLERS + CALLER_COUNT)
		if (address - (ulong)_stext - writer->offset < writer->size)
			return true;
	return false;
}

/*
 * Is one of CALLERS on the stack, with no module in between? The makers do not count: a tracer puts
 * the called function on the stack too, which says nothing of its caller. Interrupts off.
 */
bool kd_is_under_cred_caller(void)
{
	return kd_is_written_by(NULL, CALLERS, CALLER_COUNT);
}

/* Identifies a task as an owner. A cred can outlive it, so the canary tells a reused address. */
ulong kd_token_of(const union task_struct *task)
{
	ulong token = (ulong)task;

#if OPTIONAL_SIZE__task_struct__stack_canary
	token ^= *(ulong *)(task->bytes + OFFSET__task_struct__stack_canary);
#endif
	return token & ~KD_UNCOMMITTED_FLAGS;
}

bool kd_is_own_uncommitted(const union cred *cred)
{
	ulong owner = READ_ONCE(cred->owner);

	return !(preempt_count() & PREEMPT_NOT_TASK) &&
	       (owner == ~0UL || (owner & ~KD_UNCOMMITTED_FLAGS) == kd_token_of(current_task()));
}

static bool is_count(union cred *cred, const struct kd_store *store)
{
	return store->address == (ulong)kd_usage_of(cred) &&
	       kd_store_size(store) == sizeof(kd_usage) &&
	       COUNTING >> store->form % KD_FORM_SIZE & 1;
}

/* Is this one of the stores that get_cred() and put_cred() make? */
static bool is_for_reference(union cred *cred, const struct kd_store *store)
{
	return is_count(cred, store) ||
	       (store->address == (ulong)&cred->non_rcu && kd_store_size(store) == sizeof(int) &&
		store->form % KD_FORM_SIZE == KD_STORE_MOV && !(u32)store->value);
}

/* Does the store miss `maker` and `owner`? No writer may claim an uncommitted cred as its own. */
static bool spares_owner(const union cred *cred, ulong address, ulong size)
{
	return address + size <= (ulong)&cred->maker ||
	       (address >= (ulong)(&cred->owner + 1) && address + size <= (ulong)(cred + 1));
}

/* Do a patched store, if it is allowed. Its function counts references or prepares creds. */
static bool make_store(struct kd_store *store)
{
	union cred *cred = READ_ONCE(kd_creds_on) ? kd_cred_at(store->address) : NULL;
	struct kd_held held;

	if (!cred || !(is_for_reference(cred, store) ||
		       (kd_is_own_uncommitted(cred) &&
			spares_owner(cred, store->address, kd_store_size(store)))))
		return false;
	held = kd_creds_enter();
	/* Fill the cache while the caller's reference pins the cred: before a put, after a get. */
	if (is_count(cred, store) && store->form % KD_FORM_SIZE == KD_STORE_DEC &&
	    kd_is_ref_cached(cred))
		kd_ref_cache_fill(cred);
	kd_store_run(store);
	if (is_count(cred, store) && store->form % KD_FORM_SIZE == KD_STORE_INC)
		kd_ref_cache_fill(cred);
	kd_leave(held);
	return true;
}

/* Any context and any rights. What make_store() declines runs with those rights, and may fault. */
void kd_checked_cred_store(struct kd_store *store)
{
	ulong flags = irq_save();
	u32 rights = kd_this_cpu->cur_domain;
	bool is_done = rights & KD_WRITE_DISABLE(KD_KEY_SEALED) && !kd_is_strict(rights) &&
		       make_store(store);

	irq_restore(flags);
	if (!is_done)
		kd_store_run(store);
}

/* The rest of this file runs inside the fault handler. */
static bool may_fill(union cred *cred, const struct kd_violation *violation, ulong address,
		     ulong size, u64 cur_domain)
{
	ulong owner = READ_ONCE(cred->owner);
	bool is_own = kd_is_own_uncommitted(cred);
	/* One task makes a blank cred, and queues it by its rcu_head for another to fill in. */
	bool is_blank = !cred->user_ns && READ_ONCE(*(kd_usage *)kd_usage_of(cred));
	ulong head = (ulong)cred + OFFSET__cred__rcu;

	if (is_blank && address >= head && address + size <= head + SIZE__cred__rcu)
		return in_kernel_text(kd_origin(violation->regs->ip));
	if (!spares_owner(cred, address, size) ||
	    !(is_own || is_blank || owner & KD_UNCOMMITTED_EARLY))
		return false;
	return (is_own && owner & KD_UNCOMMITTED_LOOSE) ||
	       (kd_has_trusted_trace(cur_domain) &&
		kd_is_written_by(violation->regs, writers, ARRAY_SIZE(writers)));
}

/*
 * A correct module may write an uncommitted cred that is not its task's own, or fill in the task's
 * own for the kernel, as the init function of a user mode helper does.
 */
static bool is_doubtful(union cred *cred, const struct kd_violation *violation, ulong address,
			ulong size, u64 cur_domain)
{
	if (!READ_ONCE(cred->owner) || !READ_ONCE(*(kd_usage *)kd_usage_of(cred)) ||
	    !cred->user_ns || !spares_owner(cred, address, size) ||
	    !kd_has_trusted_trace(cur_domain))
		return false;
	return kd_is_own_uncommitted(cred) ||
	       kd_is_written_by(violation->regs, writers, ARRAY_SIZE(writers)) ||
	       kd_module_prepares_creds(kd_calling_module(violation->regs));
}

static bool decode(struct pt_regs *regs, ulong address, struct kd_faulted *faulted)
{
	u32 previous = kd_open(KD_RIGHTS_HANDLER);
	bool is_known =
		previous && kd_store_decode(regs, faulted) && faulted->store.address == address;

	kofferdam_close(previous);
	return is_known;
}

/* Emulating the store saves the debug exception that would end a single step. */
static enum kd_cred_verdict emulate(struct pt_regs *regs, struct kd_faulted *faulted, bool is_count)
{
	u32 previous = kd_open(KD_RIGHTS_HANDLER);

	if (is_count)
		kd_count_site_note(regs->ip);
	kd_store_run(&faulted->store);
	kd_store_retire(regs, faulted);
	kofferdam_close(previous);
	return KD_CRED_DONE;
}

/* Judge a fault on a sealed page that is neither a page table nor part of the kernel's image. */
enum kd_cred_verdict kd_cred_write(struct kd_violation *violation, u64 cur_domain)
{
	ulong address = kd_direct_address(violation->address), size;
	struct pt_regs *regs = violation->regs;
	/* A strict compartment needs a grant too, and a debugger expects its exception. */
	bool must_step = kd_is_strict(cur_domain) || regs->flags & X86_EFLAGS_TF, is_known,
	     is_inside;
	struct kd_faulted faulted;
	union cred *cred;

	if (!READ_ONCE(kd_creds_sealed))
		return KD_CRED_PERMITTED;
	kd_count(cred_faults);
	cred = kd_cred_at(address);
	is_known = cred && decode(regs, address, &faulted);
	if (is_known && is_for_reference(cred, &faulted.store))
		return must_step ? KD_CRED_PERMITTED : emulate(regs, &faulted, true);
	/* The patch thread has since put an int3 on the instruction; resuming will hit it. */
	if (kd_patches_slot_of_trap(regs->ip))
		return KD_CRED_DONE;
	size = is_known ? kd_store_size(&faulted.store)
			: violation->size ?: kd_access_size(violation) ?: sizeof(u64);
	if (!cred && kd_is_adopted_page(address) && !(cred = kd_cred_at(address + size - 1)))
		return KD_CRED_PERMITTED;
	is_inside = cred && address >= (ulong)cred;
	if (is_inside && may_fill(cred, violation, address, size, cur_domain))
		return is_known && !must_step ? emulate(regs, &faulted, false) : KD_CRED_PERMITTED;
	if (kd_has_trusted_trace(cur_domain) && kd_is_trusted_code(regs))
		return KD_CRED_PERMITTED;
	violation->owner_name = KD_CREDS_OWNER;
	if (cred)
		snprintf(violation->place, KD_TEXT_SIZE, "cred+0x%lx",
			 is_inside ? address - (ulong)cred : 0);
	if (is_inside && is_doubtful(cred, violation, address, size, cur_domain) &&
	    kd_allow_doubtful(violation))
		return KD_CRED_PERMITTED;
	return KD_CRED_REFUSED;
}
