// SPDX-License-Identifier: GPL-2.0
/* Find out what an instruction accesses, and emulate many rounds of a string instruction. */
#include "x86/stores.h"
#include "pks/cpu.h"
#include "pks/pages.h"
#include "pks/strict/level.h"
#include "pks/vkeys/vkeys.h"
#include "judge/access.h"

#define X86_TRAP_PF 14
#define OP_STORE_SEGMENT 0x8c
#define WIDEST_VECTOR 64
#define LOCK_PREFIX 0xf0
/* What the kernel puts in place of a lock prefix while there is only one CPU. */
#define UNLOCKED_PREFIX 0x3e

int insn_rip_relative(union insn *insn);
int fixup_exception(struct pt_regs *regs, int trap, ulong error, ulong address);

bool kd_insn_decode(union insn *insn, const struct pt_regs *regs)
{
	u32 previous = kofferdam_open_code();
	int error =
		insn_decode(insn, (void *)regs->ip, MAX_INSN_SIZE, ENUM__insn_mode__INSN_MODE_64);

	kofferdam_close(previous);
	return !error;
}

/* Is the address in the instruction itself, so that no caller can have chosen it? */
bool kd_access_is_named(const struct pt_regs *regs)
{
	union insn insn;

	return kd_insn_decode(&insn, regs) && insn_rip_relative(&insn);
}

bool kd_access_is_atomic(const struct pt_regs *regs)
{
	union insn insn;
	u8 prefix;

	if (!kd_insn_decode(&insn, regs))
		return false;
	prefix = insn.bytes[OFFSET__insn__prefixes__value];
	return prefix == LOCK_PREFIX || prefix == UNLOCKED_PREFIX || opcode_of(&insn) == OP_XCHG;
}

/* An upper bound on the memory operand's size; 0 for instructions never to be single-stepped. */
static ulong operand_size(const union insn *insn)
{
	u32 opcode = opcode_of(insn), last = opcode >> 8, digit = digit_of(insn);

	if (BYTES_AT(*insn, OFFSET__insn__vex_prefix))
		return WIDEST_VECTOR;
	/* A load of %ss delays the trap by an instruction, and the FPU saves whole states. */
	if (opcode == 0x8e || (opcode & ~7) == 0xd8)
		return 0;
	if (opcode == OP_STORE_SEGMENT)
		return sizeof(u16);
	if ((u8)opcode != 0x0f)
		return opcode & 1 ? insn->opnd_bytes : 1;
	switch (last) {
	case 0x00 ... 0x01:
	case 0xae:
		return 0;
	case 0x90 ... 0x9f:
	case 0xb0:
	case 0xc0:
		return 1;
	case 0xc7:
		return digit == 1 ? 2 * insn->opnd_bytes : 0;
	case 0xa3 ... 0xad:
	case 0xb1 ... 0xbf:
	case 0xc1 ... 0xc3:
		return insn->opnd_bytes;
	}
	return 16;
}

/* For bts, btr or btc with a register: how far from its operand's address the bit's word lies. */
static long bit_offset(union insn *insn, struct pt_regs *regs)
{
	u32 opcode = opcode_of(insn), unused = 64 - 8 * insn->opnd_bytes;
	const ulong *bit = opcode == OP_BTS || opcode == OP_BTR || opcode == OP_BTC
				   ? register_operand(insn, regs)
				   : NULL;

	return bit ? (long)(*bit << unused) >> (unused + 3) & -(long)insn->opnd_bytes : 0;
}

/* The first byte of a memory operand, or 0. For a vector instruction, only a store's is sure. */
ulong kd_operand_address(union insn *insn, struct pt_regs *regs)
{
	u32 previous;
	ulong address;

	if (!BYTES_AT(*insn, OFFSET__insn__modrm))
		return 0;
	if (BYTES_AT(*insn, OFFSET__insn__vex_prefix) && !insn_rip_relative(insn)) {
		bool is_store;

		previous = kofferdam_open_code();
		is_store = kd_vector_store_locate(regs, kd_read_opmask, &address);
		kofferdam_close(previous);
		if (is_store)
			return address;
	}
	return (ulong)insn_get_addr_ref(insn, regs) + bit_offset(insn, regs);
}

/* How many bytes the instruction takes from the address on; 0 unless it writes only those. */
ulong kd_access_size(const struct kd_violation *violation)
{
	struct pt_regs *regs = violation->regs;
	ulong size, address;
	union insn insn;

	if (!kd_insn_decode(&insn, regs) || insn.addr_bytes != sizeof(address))
		return 0;
	size = operand_size(&insn);
	switch (opcode_of(&insn)) {
	case OP_FIRST_STRING ... OP_LAST_STRING:
		/* Take the source, if the compartment's own rights let it write the destination. */
		address =
			violation->access == KD_READ &&
					!(kd_pkrs_of(violation->rights) >> 2 * kd_key_at(regs->di) &
					  3) &&
					!(kd_pkrs_of(violation->rights) >>
						  2 * kd_key_at(regs->di + size - 1) &
					  3)
				? regs->si
				: regs->di;
		break;
	default:
		address = kd_operand_address(&insn, regs);
	}
	return address == violation->address ? size : 0;
}

/* Apply the instruction's exception-table fixup. Returns false if it has none. */
bool kd_access_fail(struct pt_regs *regs, ulong error, ulong address)
{
	u32 previous = kofferdam_open_code();
	bool prepared = fixup_exception(regs, X86_TRAP_PF, error & ~PF_KEY, address);

	kofferdam_close(previous);
	return prepared;
}

/*
 * May a `rep movs` be emulated by one wide copy? Not from user memory, or from memory that the code
 * could not read itself. Nor if it overlaps its own source, which repeats a pattern, or copies
 * 32-bit words, which may come from a device.
 */
static bool can_copy(const struct kd_violation *violation, ulong width, ulong size)
{
	ulong source = violation->regs->si;

	return source >= page_offset_base && width != sizeof(u32) &&
	       violation->address - source >= size &&
	       !(kd_pkrs_of(violation->rights) & KD_ACCESS_DISABLE(kd_key_at(source)));
}

/*
 * Emulate as many rounds of a `rep stos` or `rep movs` as fit in `room`, since a single step runs
 * only one. `room` must not reach past the page. Returns the bytes written, or 0.
 */
ulong kd_access_repeat(const struct kd_violation *violation, ulong room)
{
	struct pt_regs *regs = violation->regs;
	ulong address = violation->address, width, size;
	u32 opcode, previous;
	union insn insn;

	if (regs->di != address || regs->cx < 2 || room <= sizeof(u64) ||
	    regs->flags & X86_EFLAGS_DF || !kd_insn_decode(&insn, regs) ||
	    !insn_has_rep_prefix(&insn) || insn.addr_bytes != sizeof(address))
		return 0;
	opcode = opcode_of(&insn);
	width = opcode & 1 ? insn.opnd_bytes : 1;
	opcode &= ~1;
	if (opcode == OP_MOVS && PAGE_SIZE - regs->si % PAGE_SIZE < room)
		room = PAGE_SIZE - regs->si % PAGE_SIZE;
	size = (room / width < regs->cx ? room / width : regs->cx) * width;
	if (opcode != OP_STOS && (opcode != OP_MOVS || !can_copy(violation, width, size)))
		return 0;
	previous = kd_is_private_key(violation->key) ||
				   (opcode == OP_MOVS && kd_is_private_key(kd_key_at(regs->si)))
			   ? kd_open(KD_RIGHTS_OPEN)
			   : 0;
	if (opcode == OP_STOS)
		for (ulong at = 0; at < size; at++)
			((volatile u8 *)address)[at] = regs->ax >> 8 * (at & (width - 1));
	else if (copy_from_kernel_nofault((void *)address, (void *)regs->si, size))
		size = 0;
	kofferdam_close(previous);
	regs->di += size;
	regs->si += opcode == OP_MOVS ? size : 0;
	regs->cx -= size / width;
	return size;
}
