// SPDX-License-Identifier: GPL-2.0
/* Writes that go ahead though the memory is another's. Interrupts off, possibly inside an NMI. */
#include "text/patches.h"
#include "heap/heap.h"
#include "heap/strict/private.h"
#include "judge/access.h"
#include "judge/judge.h"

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
bool kd_is_kernels_own_write(struct pt_regs *regs)
{
	return (in_kernel_text(kd_origin(regs->ip)) && kd_access_is_named(regs)) ||
	       is_probed(regs->ip) || kd_is_called_by(regs, KD_MAY_INTERPOSER);
}

/* A strict compartment's callers are known from the kernel's stack, whatever its own says. */
static bool is_lent(const struct kd_violation *violation, u64 word)
{
	struct pt_regs regs = kd_is_strict(word) ? kd_callers_regs(kd_stack_of(word)->activation)
						 : *violation->regs;

	return violation->key >= KD_KEY_FIRST_COMPARTMENT &&
	       kd_is_lent(&regs, violation->address, violation->key);
}

/* Is a module that works on other file systems' files writing the VFS's part of an inode? */
static bool is_stacked_write(const struct kd_violation *violation, u64 word)
{
	kd_for_each(row, kd_sgt.modules, kd_sgt.modules_end)
		if (row->uses_inodes && kd_compartment_of(row)->rights == (u32)word)
			return !kd_is_strict(word) && kd_is_in_inode(violation->address);
	return false;
}

/* These two kinds of hand-over are certain enough to be carried out whatever the policy says. */
bool kd_is_handed_over(const struct kd_violation *violation, u64 word)
{
	return is_stacked_write(violation, word) || is_lent(violation, word);
}

/* A write to the core's data or another compartment's that is granted, or is the kernel's own. */
bool kd_write_is_granted(const struct kd_violation *violation, u64 word, enum kd_exit exit)
{
	ulong last = violation->address + (violation->size ?: 1) - 1;

	return exit >= KD_DIVERTED ||
	       (kd_is_granted(word, violation->address, violation->key) &&
		kd_is_granted(word, last, violation->key)) ||
	       (kd_is_believed(word) && kd_is_kernels_own_write(violation->regs));
}

bool kd_is_excused(const struct kd_violation *violation, u64 word)
{
	return kd_write_is_granted(violation, word, kd_last_exit(violation->regs, word)) ||
	       kd_is_handed_over(violation, word);
}
