// SPDX-License-Identifier: GPL-2.0
/* Find out the facts that kd_decide() asks for. Interrupts off, possibly inside an NMI. */
#include "pks/vkeys/vkeys.h"
#include "state/loaded.h"
#include "text/patches.h"
#include "unwind/walk.h"
#include "heap/heap.h"
#include "heap/strict/private.h"
#include "report/doubtful.h"
#include "judge/access.h"
#include "judge/judge.h"
#include "judge/strict/edge.h"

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

/* Did the owner pass the object down the call chain? If strict, only the kernel's stack counts. */
static bool is_passed_down(const struct kd_violation *violation, u64 cur_domain)
{
	struct pt_regs regs = kd_is_strict(cur_domain)
				      ? kd_callers_regs(kd_stack_of(cur_domain)->activation)
				      : *violation->regs;

	return violation->key >= KD_KEY_FIRST_COMPARTMENT &&
	       kd_is_passed_down(&regs, violation->address, violation->key);
}

/* Is a module that works on other file systems' files writing the VFS's part of an inode? */
static bool is_stacked_write(const struct kd_violation *violation, u64 cur_domain)
{
	kd_for_each(row, kd_sgt.modules, kd_sgt.modules_end)
		if (row->uses_inodes && kd_is_in_domain(row, violation->domain))
			return !kd_is_strict(cur_domain) && kd_is_in_inode(violation->address);
	return false;
}

/* load_unaligned_zeropad() reads off the end of a string, into whatever page comes next. */
bool kd_is_overrun(const struct kd_violation *violation)
{
	return violation->access == KD_READ && violation->address % PAGE_SIZE == 0 &&
	       violation->address < (ulong)_stext;
}

/* Is a module reading its own code? */
static bool is_own_code(const struct kd_violation *violation)
{
	const union module *module = __module_address(violation->address);

	return module && module == __module_address(kd_module_caller(violation->regs));
}

/*
 * May the faulting code belong to another domain than the current one? That happens in an entry
 * that has no hook, and behind a borrow gate that the unwinder cannot reach.
 */
static bool may_be_others(const struct kd_violation *violation)
{
	const struct kd_sgt_module *module = kd_module_at(kd_isolated_caller(violation->regs));

	return module ? !kd_is_in_domain(module, violation->domain)
		      : kd_trace_breaks_off(violation->regs);
}

/* Is any byte of a store closed? `room` counts the bytes before the page's first closed one. */
static bool hits_closed(const struct kd_violation *violation, ulong room)
{
	ulong size, next = (violation->address | ~PAGE_MASK) + 1, left = next - violation->address;

	if (room >= sizeof(u64) || !room)
		return !room;
	/* kd_access_size() is exact only up to 8 bytes. */
	if ((size = kd_access_size(violation)) <= room || size > sizeof(u64))
		return false;
	/* A single step has the core's rights, so the next page would not fault: check it here. */
	return room < left ||
	       (kd_owner_at(next) >= KD_KEY_CORE && kd_owner_at(next) != KD_KEY_SHARED &&
		!kd_domain_owns(violation->domain, kd_owner_at(next)) &&
		kd_room_before_closed(next, kd_owner_at(next), size - left) < size - left);
}

static bool protects_others(u64 entry, struct kd_domain domain)
{
	return entry & PTE_PRESENT && !(entry & PTE_USER) && entry & KD_OUR_BITS &&
	       !kd_domain_owns(domain, kd_owner_of(entry));
}

static bool links_table(u64 entry)
{
	return (entry & (PTE_PRESENT | PTE_LARGE)) == PTE_PRESENT &&
	       kd_mark_of(kd_entry_at((ulong)kd_pgtable_of(entry)));
}

/*
 * Is a driver setting a page-table entry that protects no other domain? It must either call
 * set_pte() or the like, or get entries from its imports and write one as the inline accessors do.
 */
static bool sets_own_entry(const struct kd_violation *violation, bool is_diverted_leaf)
{
	const struct kd_sgt_module *module = kd_module_at(kd_origin(violation->source));
	u64 entry = READ_ONCE(*(u64 *)(violation->address & -sizeof(u64)));

	if (KD_SEALS_TABLES || protects_others(entry, violation->domain))
		return false;
	return is_diverted_leaf || (module && module->sets_entries && !links_table(entry) &&
				    (kd_access_is_atomic(violation->regs) ||
				     (violation->address % sizeof(u64) == 0 &&
				      kd_access_size(violation) == sizeof(u64))));
}

/* Does a grant cover the write? Its size is known only for a strict compartment. */
static bool is_granted(const struct kd_violation *violation)
{
	return kd_is_granted(violation->domain, violation->address, violation->key) &&
	       (violation->size <= 1 ||
		kd_is_granted(violation->domain, violation->address + violation->size - 1,
			      violation->key));
}

/* One stack walk gives all three facts about how the compartment left its code. */
static void learn_exit(struct kd_facts *facts, const struct kd_violation *violation)
{
	enum kd_exit exit = kd_last_exit(violation->regs, violation->domain);

	kd_learn(facts, KD_FACT_BORROWED, exit == KD_BORROWED);
	kd_learn(facts, KD_FACT_DIVERTED, exit >= KD_DIVERTED);
	kd_learn(facts, KD_FACT_DIVERTED_LEAF, exit == KD_DIVERTED_LEAF);
}

static bool find_out(enum kd_fact fact, const struct kd_facts *facts,
		     struct kd_violation *violation, u64 cur_domain)
{
	ulong address = violation->address;

	switch (fact) {
	case KD_FACT_REFUSES_DOUBTFUL:
		return kd_refuses_doubtful(violation->domain);
	case KD_FACT_KERNELS_OWN_WRITE:
		return is_kernels_own_write(violation->regs);
	case KD_FACT_BY_READER:
		return kd_is_called_by(violation->regs, KD_MAY_READER);
	case KD_FACT_BY_TRUSTED_MODULE:
		return kd_is_trusted_code(violation->regs);
	case KD_FACT_OWN_CODE:
		return is_own_code(violation);
	case KD_FACT_OVERRUN:
		return kd_is_overrun(violation);
	case KD_FACT_SETS_OWN_ENTRY:
		return sets_own_entry(violation, facts->holding >> KD_FACT_DIVERTED_LEAF & 1);
	case KD_FACT_SHARED_BY_OWNER:
		return kd_strict_admits(violation);
	case KD_FACT_GRANTED:
		return is_granted(violation);
	case KD_FACT_CLOSED:
		violation->room = kd_room_before_closed(address, violation->key,
							PAGE_SIZE - address % PAGE_SIZE);
		return hits_closed(violation, violation->room);
	case KD_FACT_MAY_BE_OTHERS:
		return may_be_others(violation);
	case KD_FACT_HANDED_OVER:
		return is_stacked_write(violation, cur_domain) ||
		       is_passed_down(violation, cur_domain);
	default:
		return false;
	}
}

/* Decide on an access that has faulted, finding out only those facts that the decision asks for. */
enum kd_verdict kd_judge_access(struct kd_violation *violation, enum kd_target target,
				u64 cur_domain)
{
	struct kd_facts facts = { .target = target };
	enum kd_verdict verdict;
	enum kd_fact missing;

	kd_learn(&facts, KD_FACT_IS_WRITE, violation->access == KD_WRITE);
	kd_learn(&facts, KD_FACT_IN_COMPARTMENT, kd_is_compartment(cur_domain));
	kd_learn(&facts, KD_FACT_IS_STRICT, kd_is_strict(cur_domain));
	kd_learn(&facts, KD_FACT_TRACE_IS_TRUSTED, kd_has_trusted_trace(cur_domain));
	if (!kd_may_be_shared(violation->key))
		kd_learn(&facts, KD_FACT_SHARED_BY_OWNER, false);
	/* Every decision on data asks for KD_FACT_BORROWED first. */
	if (target == KD_TARGET_DATA)
		learn_exit(&facts, violation);
	while ((verdict = kd_decide(facts, &missing)) == KD_UNDECIDED)
		if (missing >= KD_FACT_BORROWED && missing <= KD_FACT_DIVERTED_LEAF)
			learn_exit(&facts, violation);
		else
			kd_learn(&facts, missing, find_out(missing, &facts, violation, cur_domain));
	return verdict;
}
