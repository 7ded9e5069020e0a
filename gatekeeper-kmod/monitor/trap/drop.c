// SPDX-License-Identifier: GPL-2.0
/*
 * Skip an instruction whose access is refused. If it has a result, that says "failed": no lock has
 * been taken, no bit was clear, and no count has reached zero. Runs in the trap handlers.
 */
#include "x86/stores.h"
#include "pks/pages.h"
#include "judge/access.h"
#include "trap/trap.h"

#define X86_EFLAGS_CF 0x001UL
#define ARITHMETIC_FLAGS 0x8d5UL

#define OP_MOVSXD 0x63
#define OP_XCHG_BYTE 0x86
#define OP_LOAD_BYTE 0x8a
#define OP_LOAD 0x8b
#define OP_PUSHF 0x9c
#define OP_POPF 0x9d
#define OP_CLI 0xfa
#define OP_STI 0xfb
#define OP_WRMSR 0x300f
#define OP_SYSTEM_GROUP 0x010f
#define OP_CMPXCHG_BYTE 0xb00f
#define OP_CMPXCHG 0xb10f
#define OP_MOVZX_BYTE 0xb60f
#define OP_MOVZX_WORD 0xb70f
#define OP_BIT_GROUP 0xba0f
#define OP_MOVSX_BYTE 0xbe0f
#define OP_MOVSX_WORD 0xbf0f
#define OP_XADD_BYTE 0xc00f
#define OP_XADD 0xc10f
#define OP_CMPXCHG_DOUBLE 0xc70f
#define DIGIT_BTS 5
#define DIGIT_BTR 6
/* Does the instruction read its memory operand, write it back, and set the arithmetic flags? */
static bool is_arithmetic_store(const union insn *insn)
{
	u32 opcode = opcode_of(insn), digit = digit_of(insn);

	switch (opcode) {
	case 0x00 ... 0x37:
		return opcode % 8 < 2;
	case 0x80 ... 0x83:
		return digit != 7;
	case 0xc0 ... 0xc1:
	case 0xd0 ... 0xd3:
	case OP_CMPXCHG_BYTE:
	case OP_CMPXCHG:
	case OP_XADD_BYTE:
	case OP_XADD:
		return true;
	case 0xf6 ... 0xf7:
		return digit == 3;
	case 0xfe ... 0xff:
		return digit < 2;
	}
	return false;
}

/* Does the instruction only read its memory operand, and set the arithmetic flags? */
static bool is_arithmetic_load(const union insn *insn)
{
	u32 opcode = opcode_of(insn);

	return (opcode < 0x3c && opcode % 8 < 4) || (opcode >= 0x80 && opcode <= 0x85) ||
	       (opcode >> 1 == 0xf6 >> 1 && !digit_of(insn));
}

/* For bts, btr or btc, the ModRM digit of its form with an immediate; otherwise 0. */
static u32 bit_operation(const union insn *insn)
{
	switch (opcode_of(insn)) {
	case OP_BTS:
	case OP_BTR:
	case OP_BTC:
		return DIGIT_BTS + (opcode_of(insn) - OP_BTS) / (OP_BTR - OP_BTS);
	case OP_BIT_GROUP:
		return digit_of(insn) >= DIGIT_BTS ? digit_of(insn) : 0;
	}
	return 0;
}

static bool is_vector_move(u32 opcode)
{
	return opcode == 0x11 || opcode == 0x13 || opcode == 0x17 || opcode == 0x29 ||
	       opcode == 0x2b || opcode == 0x7e || opcode == 0x7f || opcode == 0xd6 ||
	       opcode == 0xe7;
}

/* Is this one of the instructions with a ModRM byte that loops store with? */
static bool stores(const union insn *insn)
{
	u32 opcode = opcode_of(insn), second = opcode >> 8;

	if (BYTES_AT(*insn, OFFSET__insn__vex_prefix))
		return is_vector_move(opcode);
	if (is_arithmetic_store(insn) || bit_operation(insn))
		return true;
	if ((u8)opcode == 0x0f)
		return is_vector_move(second) || second >> 4 == 9 || second == 0xc3 ||
		       opcode == OP_CMPXCHG_DOUBLE;
	return (opcode >= OP_XCHG_BYTE && opcode < OP_LOAD_BYTE) || opcode >> 1 == 0xc6 >> 1 ||
	       (opcode >> 1 == 0xf6 >> 1 && digit_of(insn) == 2);
}

struct kd_peek kd_access_peek(struct pt_regs *regs)
{
	struct kd_peek peek = {};
	union insn insn;
	u32 opcode;

	if (!kd_insn_decode(&insn, regs))
		return peek;
	opcode = opcode_of(&insn);
	peek.can_be_stepped = opcode != OP_PUSHF && opcode != OP_POPF && opcode != OP_CLI &&
			      opcode != OP_STI && opcode != OP_WRMSR && opcode != OP_SYSTEM_GROUP;
	if ((opcode & ~1) == OP_MOVS || (opcode & ~1) == OP_STOS) {
		long bytes = (opcode & 1 ? insn.opnd_bytes : 1) *
			     (insn_has_rep_prefix(&insn) ? regs->cx : 1);

		peek.store = regs->di;
		peek.store_end = regs->di + (regs->flags & X86_EFLAGS_DF ? -bytes : bytes);
	} else if (stores(&insn) && (u8)insn.bytes[OFFSET__insn__modrm__value] >> 6 != 3) {
		peek.store = peek.store_end = kd_operand_address(&insn, regs);
	}
	return peek;
}

/* Write a register as a mov of `size` bytes would. */
static void set_register(ulong *reg, ulong value, ulong size)
{
	if (size == sizeof(u32))
		*reg = (u32)value;
	else
		memcpy(reg, &value, size);
}

static void give_zero(union insn *insn, struct pt_regs *regs)
{
	ulong *destination = register_operand(insn, regs), *const low[] = { &regs->ax, &regs->cx,
									    &regs->dx, &regs->bx };
	bool is_byte = opcode_of(insn) == OP_LOAD_BYTE;

	/* With no REX prefix, the last four byte registers are %ah to %bh. */
	if (is_byte && !BYTES_AT(*insn, OFFSET__insn__rex_prefix) && digit_of(insn) >= 4)
		*low[digit_of(insn) - 4] &= ~0xff00UL;
	else if (destination && destination != &regs->sp)
		set_register(destination, 0, is_byte ? 1 : insn->opnd_bytes);
}

/* Give a cmpxchg or an xadd the old value, unless its caller would take that for success. */
static void give_old_value(struct pt_regs *regs)
{
	u32 previous = kofferdam_open_code();
	struct kd_faulted faulted;
	const struct kd_store *store = &faulted.store;
	ulong old = 0, size, mask;

	if (kd_store_decode(regs, &faulted)) {
		size = kd_store_size(store);
		mask = ~0UL >> (64 - 8 * size);
		/* Code and hidden memory stay unread. */
		if (!(KD_RIGHTS_CORE & KD_ACCESS_DISABLE(kd_key_at(store->address))))
			copy_from_kernel_nofault(&old, (void *)store->address, size);
		if (store->form % KD_FORM_SIZE == KD_STORE_XADD) {
			/* The caller must seem to take no first reference, and drop no last. */
			while (!(old & mask) || !((old + store->value) & mask))
				old++;
			set_register(faulted.receiver, old, size);
		} else if (old != (regs->ax & mask)) {
			set_register(&regs->ax, old, size);
		} else {
			/* Make it look as if another CPU had stored the same value first. */
			set_register(&regs->ax, store->value ^ !((old ^ store->value) & mask),
				     size);
		}
	}
	kofferdam_close(previous);
}

static bool drop_store(union insn *insn, struct pt_regs *regs)
{
	u32 opcode = opcode_of(insn), bit = bit_operation(insn);

	/* These flags mean "above zero" and "not equal". */
	if (is_arithmetic_store(insn))
		regs->flags &= ~ARITHMETIC_FLAGS;
	if (bit)
		regs->flags = (regs->flags & ~X86_EFLAGS_CF) | (bit != DIGIT_BTR);
	switch (opcode) {
	case OP_XADD_BYTE:
	case OP_XADD:
		give_old_value(regs);
		return false;
	case OP_CMPXCHG_BYTE:
	case OP_CMPXCHG:
		give_old_value(regs);
		return true;
	case OP_CMPXCHG_DOUBLE:
		regs->flags &= ~X86_EFLAGS_ZF;
		regs->ax = ~regs->ax;
		return true;
	}
	/* An xchg gets its own value back, as if that had been there already. */
	return bit || opcode == OP_XCHG_BYTE || opcode == OP_XCHG;
}

/* Skip the instruction. Returns whether the code now sees a failure, and so may retry. */
bool kd_access_drop(struct pt_regs *regs, enum kd_access access)
{
	bool has_failed = false;
	union insn insn;

	if (KD_PKS && kd_port_input_drop(regs))
		return false;
	if (!kd_insn_decode(&insn, regs)) {
		/* The next instruction is unknown. A jump to 0 ends the task with an oops. */
		regs->ip = 0;
		return false;
	}
	switch (opcode_of(&insn)) {
	case OP_FIRST_STRING ... OP_LAST_STRING:
		if (insn_has_rep_prefix(&insn))
			regs->cx = 0;
		/* Make cmps and scas find no match. */
		if ((opcode_of(&insn) & 6) == 6)
			regs->flags &= ~ARITHMETIC_FLAGS;
		break;
	case OP_LOAD_BYTE:
	case OP_LOAD:
	case OP_MOVSXD:
	case OP_MOVZX_BYTE:
	case OP_MOVZX_WORD:
	case OP_MOVSX_BYTE:
	case OP_MOVSX_WORD:
		give_zero(&insn, regs);
		break;
	default:
		has_failed = access == KD_WRITE && drop_store(&insn, regs);
		/* A refused comparison with memory finds no match. */
		if (access == KD_READ && is_arithmetic_load(&insn))
			regs->flags &= ~ARITHMETIC_FLAGS;
	}
	regs->ip += insn.length;
	return has_failed;
}
