// SPDX-License-Identifier: GPL-2.0
/*
 * Find the borrow gate above a fault without the kernel's unwinder, which takes thousands of
 * instructions. This knows only plain frames of vmlinux and of the monitor, and caches each. It
 * gives up at anything else, and walk.c then decides. Interrupts off, possibly inside an NMI.
 */
#include "pks/domain.h"
#include "state/loaded.h"
#include "text/patches.h"
#include "unwind/labels.h"
#include "unwind/walk.h"

#define CACHE_BITS 8
#define MOST_FRAMES 32
#define ORC_REGISTER_BITS 4
#define ORC_BP_MASK (((1 << ORC_REGISTER_BITS) - 1) << ORC_REGISTER_BITS)

struct orc {
	short sp_offset, bp_offset;
	u16 flags;
};

union module_orc {
	MEMBER(module, arch__num_orcs, u32);
	MEMBER(module, arch__orc_unwind_ip, const s32 *);
	MEMBER(module, arch__orc_unwind, const struct orc *);
};

/* How to get from an address to its caller. One word, so that it needs no lock. */
union step {
	struct {
		/* All code lies in the top 4 GiB. */
		u32 address;
		/* The caller's stack pointer is this far above %rsp, or if negative above %rbp. */
		short depth;
		/* The saved %rbp's offset from that pointer, or 0 if %rbp is unchanged. */
		short saved;
	};
	u64 word;
};

/* A two-way cache of unwind steps, newer first, so that two hot addresses can share a set. */
static union step step_cache[1 << CACHE_BITS][2] __core_writes;

extern const s32 __start_orc_unwind_ip[], __stop_orc_unwind_ip[];
extern const struct orc __start_orc_unwind[];

/* The last ORC row at or before an address. Both tables are sorted, and never change. */
static const struct orc *search(const s32 *rows, ulong count, const struct orc *states,
				ulong address)
{
	const s32 *row = rows;

	for (; count > 1; count -= count / 2)
		if ((ulong)&row[count / 2] + row[count / 2] <= address)
			row += count / 2;
	return count && (ulong)row + *row <= address ? &states[row - rows] : NULL;
}

/* The ORC row for an address; NULL for a frame that walk.c treats specially. */
static const struct orc *state_at(ulong address)
{
	const union module_orc *own = (void *)&__this_module;

	if (in_kernel_text(address))
		return in_entry_text(address) || in_thread_start(address)
			       ? NULL
			       : search(__start_orc_unwind_ip,
					__stop_orc_unwind_ip - __start_orc_unwind_ip,
					__start_orc_unwind, address);
	if (!kd_in_monitor(address) || kd_origin(address) != address ||
	    address + 1 == (ulong)kd_entered_return)
		return NULL;
	return search(own->arch__orc_unwind_ip, own->arch__num_orcs, own->arch__orc_unwind,
		      address);
}

static union step step_from_orc(ulong address)
{
	const struct orc *state = state_at(address);
	union step step = { .address = address };
	u32 bp = state ? state->flags & ORC_BP_MASK : 0;

	if (!state || state->sp_offset <= 0 || (bp && bp != (KD_ORC_FRAMED_FLAGS & ORC_BP_MASK)))
		return (union step){};
	if ((state->flags & ~ORC_BP_MASK) == KD_ORC_CALL_FLAGS)
		step.depth = state->sp_offset;
	else if (state->flags == KD_ORC_FRAMED_FLAGS)
		step.depth = -state->sp_offset;
	step.saved = bp ? state->bp_offset : 0;
	return step.depth && step.saved <= 0 ? step : (union step){};
}

/* Is the stack mapped up to `end`? `readable` caches how far it is. A corrupt one may overrun. */
static bool reaches(ulong *readable, ulong end)
{
	for (; *readable < end; *readable += PAGE_SIZE)
		if (copy_from_kernel_nofault(&(u8){ 0 }, (void *)*readable, 1))
			return false;
	return true;
}

/* The borrow gate by which the compartment with these rights has last left its code, or NULL. */
const struct kd_sgt_gate *kd_raising_gate(const struct pt_regs *regs, u32 rights)
{
	ulong address = regs->ip, sp = regs->sp, bp = regs->bp, readable = PAGE_ALIGN(sp);

	for (u32 frame = 0; frame < MOST_FRAMES && (long)address == (s32)address; frame++) {
		union step *set = step_cache[hash_address(address, CACHE_BITS)];
		union step step = { .word = READ_ONCE(set[0].word) };
		ulong above;

		if (step.address != (u32)address)
			step.word = READ_ONCE(set[1].word);
		if (step.address != (u32)address || !step.depth) {
			const struct kd_sgt_module *module = kd_module_at(address);
			const struct kd_sgt_gate *gate =
				module ? kd_gate_at(module, address) : NULL;

			if (module)
				return frame && gate && gate->kind == KD_GATE_BORROW &&
						       kd_rights_of(module) == rights
					       ? gate
					       : NULL;
			if (!(step = step_from_orc(address)).depth)
				return NULL;
			WRITE_ONCE(set[1].word, READ_ONCE(set[0].word));
			WRITE_ONCE(set[0].word, step.word);
		}
		above = step.depth > 0 ? sp + step.depth : bp - step.depth;
		if (above - sp - sizeof(ulong) > KD_THREAD_SIZE || !reaches(&readable, above))
			return NULL;
		/* A slot below the stack pointer has been popped already. */
		if (step.saved && above + step.saved >= sp)
			bp = *(ulong *)(above + step.saved);
		sp = above;
		/* Step back into the call, whose frame may differ from the next instruction's. */
		address = ((ulong *)above)[-1] - 1;
	}
	return NULL;
}
