// SPDX-License-Identifier: GPL-2.0
/* Look at an instruction; and, inside the fault handler, leave out the one that faulted. */
#include "monitor.h"

#define X86_TRAP_PF 14
#define MAX_INSN_SIZE 15

#define OP_MOVSXD 0x63
#define OP_LOAD 0x8b
#define OP_FIRST_STRING 0xa4
#define OP_MOVS 0xa4
#define OP_STOS 0xaa
#define X86_EFLAGS_DF 0x400
#define OP_LAST_STRING 0xaf
/* Two-byte opcodes, as they lie in memory. */
#define OP_CMPXCHG_BYTE 0xb00f
#define OP_CMPXCHG 0xb10f
#define OP_CMPXCHG_DOUBLE 0xc70f
#define OP_MOVZX_BYTE 0xb60f
#define OP_MOVZX_WORD 0xb70f
#define OP_MOVSX_BYTE 0xbe0f
#define OP_MOVSX_WORD 0xbf0f
#define OP_BTS 0xab0f
#define OP_BTR 0xb30f
#define OP_BTC 0xbb0f
#define WIDEST_VECTOR 64

union insn {
	BYTES(SIZE__insn);
	MEMBER(insn, length, u8);
	MEMBER(insn, opnd_bytes, u8);
	MEMBER(insn, addr_bytes, u8);
};

int insn_decode(union insn *insn, const void *code, int size, int mode);
int insn_rip_relative(union insn *insn);
bool insn_has_rep_prefix(union insn *insn);
int insn_get_modrm_reg_off(union insn *insn, struct pt_regs *regs);
void *insn_get_addr_ref(union insn *insn, struct pt_regs *regs);
int fixup_exception(struct pt_regs *regs, int trap, ulong error, ulong address);

static bool decode(union insn *insn, const struct pt_regs *regs)
{
	u32 previous = kofferdam_open_code();
	int error =
		insn_decode(insn, (void *)regs->ip, MAX_INSN_SIZE, ENUM__insn_mode__INSN_MODE_64);

	kofferdam_close(previous);
	return !error;
}

static ulong *register_operand(union insn *insn, struct pt_regs *regs)
{
	int offset = insn_get_modrm_reg_off(insn, regs);

	return offset < 0 ? NULL : (void *)regs + offset;
}

#define BYTES_AT(insn, field) ((u8)(insn).bytes[(field) + OFFSET__insn_field__nbytes])

/* Needs readable code, which may end with its page. */
bool kd_decode_layout(const u8 *code, struct kd_layout *layout)
{
	u8 copy[MAX_INSN_SIZE], size = sizeof(copy), at;
	union insn insn;

	while (size && copy_from_kernel_nofault(copy, code, size))
		size--;
	if (insn_decode(&insn, copy, size, ENUM__insn_mode__INSN_MODE_64))
		return false;
	*layout = (struct kd_layout){ .size = insn.length };
	at = layout->opcode =
		BYTES_AT(insn, OFFSET__insn__prefixes) + BYTES_AT(insn, OFFSET__insn__rex_prefix);
	at += BYTES_AT(insn, OFFSET__insn__vex_prefix) + BYTES_AT(insn, OFFSET__insn__opcode);
	layout->modrm = BYTES_AT(insn, OFFSET__insn__modrm) ? at : 0;
	at += BYTES_AT(insn, OFFSET__insn__modrm) + BYTES_AT(insn, OFFSET__insn__sib);
	layout->displacement_size = BYTES_AT(insn, OFFSET__insn__displacement);
	layout->displacement = layout->displacement_size ? at : 0;
	at += layout->displacement_size;
	layout->immediate_size = insn.length - at;
	layout->immediate = layout->immediate_size ? at : 0;
	return true;
}

/* Is the address in the instruction itself, so that no caller can have chosen it? */
bool kd_access_is_named(const struct pt_regs *regs)
{
	union insn insn;

	return decode(&insn, regs) && insn_rip_relative(&insn);
}

static u32 opcode_of(const union insn *insn)
{
	return *(u32 *)(insn->bytes + OFFSET__insn__opcode__value);
}

/* Of its memory operand, or more; 0 for the few that must never be stepped. */
static ulong operand_size(const union insn *insn)
{
	u32 opcode = opcode_of(insn), last = opcode >> 8;
	u32 digit = *(u8 *)(insn->bytes + OFFSET__insn__modrm__value) >> 3 & 7;

	if (BYTES_AT(*insn, OFFSET__insn__vex_prefix))
		return WIDEST_VECTOR;
	/* A load of %ss puts the trap off by an instruction, and the FPU saves whole states. */
	if (opcode == 0x8e || (opcode & ~7) == 0xd8)
		return 0;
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

/* How many bytes the instruction takes from the address on; 0 unless it writes only those. */
ulong kd_access_size(const struct kd_violation *violation)
{
	struct pt_regs *regs = violation->regs;
	ulong size, address, *bit;
	union insn insn;

	if (!decode(&insn, regs) || insn.addr_bytes != sizeof(address))
		return 0;
	size = operand_size(&insn);
	switch (opcode_of(&insn)) {
	case OP_FIRST_STRING ... OP_LAST_STRING:
		/* Its source, if the compartment could write the destination itself. */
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
	case OP_BTS:
	case OP_BTR:
	case OP_BTC:
		if (!(bit = register_operand(&insn, regs)))
			return 0;
		address = (ulong)insn_get_addr_ref(&insn, regs) +
			  ((long)(*bit << (64 - 8 * size)) >> (64 - 8 * size + 3) & -size);
		break;
	default:
		address = BYTES_AT(insn, OFFSET__insn__modrm)
				  ? (ulong)insn_get_addr_ref(&insn, regs)
				  : 0;
	}
	return address == violation->address ? size : 0;
}

/* If the code is prepared for this access to fail, let it fail. */
bool kd_access_fail(struct pt_regs *regs, ulong error, ulong address)
{
	u32 previous = kofferdam_open_code();
	bool prepared = fixup_exception(regs, X86_TRAP_PF, error & ~PF_KEY, address);

	kofferdam_close(previous);
	return prepared;
}

/*
 * Not from a user, or from what the code could not read itself. A copy onto its own source repeats
 * a pattern, and one of 32-bit words may be from a device; a wider copy would do neither right.
 */
static bool can_copy(const struct kd_violation *violation, ulong width, ulong size)
{
	ulong source = violation->regs->si;

	return source >= page_offset_base && width != sizeof(u32) &&
	       violation->address - source >= size &&
	       !(kd_pkrs_of(violation->rights) & KD_ACCESS_DISABLE(kd_key_at(source)));
}

/*
 * A single step carries out one round of a string instruction. This does as many as fit in `room`,
 * which ends with the page at the latest. Returns how many bytes it has written, if any.
 */
ulong kd_access_repeat(const struct kd_violation *violation, ulong room)
{
	struct pt_regs *regs = violation->regs;
	ulong address = violation->address, width, size;
	u32 opcode, previous;
	union insn insn;

	if (regs->di != address || regs->cx < 2 || room <= sizeof(u64) ||
	    regs->flags & X86_EFLAGS_DF || !decode(&insn, regs) || !insn_has_rep_prefix(&insn) ||
	    insn.addr_bytes != sizeof(address))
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

/* Skip the instruction, with results that bring the usual loops around it to an end. */
void kd_access_drop(struct pt_regs *regs)
{
	union insn insn;
	ulong *destination;

	if (!decode(&insn, regs)) {
		/* There is no telling where to go on. A jump to 0 ends the task with an oops. */
		regs->ip = 0;
		return;
	}
	switch (opcode_of(&insn)) {
	case OP_FIRST_STRING ... OP_LAST_STRING:
		if (insn_has_rep_prefix(&insn))
			regs->cx = 0;
		break;
	case OP_CMPXCHG_BYTE:
	case OP_CMPXCHG:
	case OP_CMPXCHG_DOUBLE:
		regs->flags |= X86_EFLAGS_ZF;
		break;
	case OP_LOAD:
	case OP_MOVSXD:
	case OP_MOVZX_BYTE:
	case OP_MOVZX_WORD:
	case OP_MOVSX_BYTE:
	case OP_MOVSX_WORD:
		destination = register_operand(&insn, regs);
		if (destination && destination != &regs->sp)
			*destination = 0;
		break;
	}
	regs->ip += insn.length;
}
