// SPDX-License-Identifier: GPL-2.0
/*
 * Emulate an `ins` that rewrite/port_input.c has turned into a trap: judge the store, and only
 * then read the port. Runs in the handler of invalid opcodes.
 */
#include "x86/insn.h"
#include "kernel/kprobes.h"
#include "kernel/modules.h"
#include "pks/pages.h"
#include "pks/vkeys/vkeys.h"
#include "trap/trap.h"

/* The most bytes that are read in one trap, with interrupts off. */
#define MOST_BYTES 256

/*
 * A wild jump can land on the trap's opcode too, so it must be in a patch, or in a kprobe's copy of
 * one. Patches are forgotten early in init code and in a module that is going, where asynchronous
 * work may still run.
 */
static bool may_be_patched(const u8 *code)
{
	const union module *module = kd_module_of((ulong)code);

	if (module) {
		struct kd_span text = kd_text_of(module);

		if (!kd_in_span(&text, (ulong)code) ||
		    module->state == ENUM__module_state__MODULE_STATE_GOING)
			return true;
	}
	return kd_patches_within(code, code + 1, KD_PATCH_REWRITE, 0) ||
	       (!module && in_module_area((ulong)code));
}

/* The trapped `ins` that has raised an exception, if it is one. Needs readable code. */
struct kd_port_input kd_trapped_port_input(const struct pt_regs *regs)
{
	const u8 *code = (const u8 *)regs->ip;
	struct kd_port_input input = kd_decode_port_input(code, OP_TRAP);
	u8 buffer[MAX_INSN_SIZE];

	/* Another CPU may have armed a kprobe here since the exception. */
	if (!input.size)
		input = kd_decode_port_input(kd_unprobed(code, buffer), OP_TRAP);
	return input.size && may_be_patched(code) ? input : (struct kd_port_input){};
}

/* Skip the instruction if it is a trapped `ins`. Returns whether it was. */
bool kd_port_input_drop(struct pt_regs *regs)
{
	u32 previous = kofferdam_open_code();
	struct kd_port_input input = kd_trapped_port_input(regs);

	regs->ip += input.size;
	regs->cx = input.repeats ? 0 : regs->cx;
	kofferdam_close(previous);
	return input.size;
}

static u32 read_port(u16 port, u32 width)
{
	u32 value = 0;

	if (width == sizeof(u8))
		asm volatile("inb %w1, %b0" : "+a"(value) : "d"(port));
	else if (width == sizeof(u16))
		asm volatile("inw %w1, %w0" : "+a"(value) : "d"(port));
	else
		asm volatile("inl %w1, %0" : "+a"(value) : "d"(port));
	return value;
}

/* Returns KD_STEP if the store to `address` may go ahead, and otherwise how the code resumes. */
static enum kd_outcome judge(struct pt_regs *regs, ulong address, u64 cur_domain)
{
	u64 entry = kd_entry_at(address);
	u32 key = kd_key_of(entry), owner = kd_owner_of(entry);

	if (!kd_is_compartment(cur_domain) || (long)address >= 0 ||
	    !(kd_pkrs_of(cur_domain) >> 2 * key & 3) ||
	    (kd_is_vkey(owner) && owner == kd_vkey_of(cur_domain)))
		return KD_STEP;
	return kd_judge_fault(regs, PF_WRITE | PF_KEY, address, owner, cur_domain);
}

/* Emulate up to MOST_BYTES of the instruction. It traps again until its count is 0. */
enum kd_outcome kd_port_input(struct pt_regs *regs, struct kd_port_input input, u64 cur_domain)
{
	ulong once = 1, *count = input.repeats ? &regs->cx : &once;
	u32 width = input.width;

	/* The stores below have the core's rights, and fault as the core's own would. */
	kofferdam_close(KD_RIGHTS_CORE);
	for (u32 left = MOST_BYTES / width; left && *count; left--, --*count) {
		ulong last = regs->di + width - 1;
		enum kd_outcome outcome = judge(regs, regs->di, cur_domain);
		u32 value;

		if (outcome == KD_STEP && (last ^ regs->di) & PAGE_MASK)
			outcome = judge(regs, last & PAGE_MASK, cur_domain);
		if (outcome != KD_STEP)
			return outcome;
		value = read_port(regs->dx, width);
		memcpy((void *)regs->di, &value, width);
		regs->di += regs->flags & X86_EFLAGS_DF ? -(long)width : width;
	}
	regs->ip += *count ? 0 : input.size;
	return KD_RESUME;
}
