// SPDX-License-Identifier: GPL-2.0
/* Decode the operands of an instruction, and say in which ways it can be encoded anew. */
#include "x86/operand.h"

/* With more prefixes, a wider encoding could pass the limit of 15 bytes. */
#define MAX_PREFIXES 4

/*
 * Instructions that do the same wherever they lie. None uses rsi implicitly, only cmpxchg16b uses
 * rbx so, and none with a wide immediate uses rcx so. An opcode's high byte is its map: 1 for 0f,
 * 2 for 0f 38, 3 for 0f 3a. `regs` has a bit for each value allowed in the reg field.
 */
static const struct range {
	unsigned short first, last;
	u8 regs, kind;
} ranges[] = {
	{ 0x000, 0x03d, 0xff, GENERAL }, /* add, or, adc, sbb, and, sub, xor, cmp */
	{ 0x063, 0x063, 0xff, GENERAL }, /* movslq */
	{ 0x068, 0x069, 0xff, GENERAL }, /* push, imul */
	{ 0x06b, 0x06b, 0xff, GENERAL }, /* imul */
	{ 0x080, 0x081, 0xff, OTHER },	 /* add to cmp, with an immediate */
	{ 0x083, 0x083, 0xff, OTHER },	 /* add to cmp, with a byte immediate */
	{ 0x084, 0x08b, 0xff, GENERAL }, /* test, xchg, mov */
	{ 0x08d, 0x08d, 0xff, GENERAL }, /* lea */
	{ 0x08f, 0x08f, 0x01, FIXED },	 /* pop */
	{ 0x0a0, 0x0a3, 0xff, FIXED },	 /* mov, with a 64-bit address */
	{ 0x0a9, 0x0a9, 0xff, OTHER },	 /* test */
	{ 0x0b8, 0x0c1, 0xff, OTHER },	 /* mov, shifts */
	{ 0x0c6, 0x0c7, 0x01, OTHER },	 /* mov */
	{ 0x0d0, 0x0d3, 0xff, OTHER },	 /* shifts */
	{ 0x0f6, 0x0f7, 0xff, OTHER },	 /* test, not, neg, mul, div */
	{ 0x0fe, 0x0ff, 0x43, OTHER },	 /* inc, dec, push */
	{ 0x10d, 0x10d, 0xff, OTHER },	 /* prefetchw */
	{ 0x110, 0x118, 0xff, OTHER },	 /* SSE, prefetch */
	{ 0x11f, 0x11f, 0xff, OTHER },	 /* nop */
	{ 0x128, 0x12b, 0xff, OTHER },	 /* SSE */
	{ 0x12c, 0x12f, 0xff, GENERAL }, /* SSE, some to a general register */
	{ 0x140, 0x150, 0xff, GENERAL }, /* cmov, movmsk */
	{ 0x151, 0x176, 0xff, OTHER },	 /* SSE */
	{ 0x17c, 0x17f, 0xff, OTHER },	 /* SSE */
	{ 0x190, 0x19f, 0xff, OTHER },	 /* set */
	{ 0x1a3, 0x1a5, 0xff, GENERAL }, /* bt, shld */
	{ 0x1ab, 0x1ad, 0xff, GENERAL }, /* bts, shrd */
	{ 0x1af, 0x1b1, 0xff, GENERAL }, /* imul, cmpxchg */
	{ 0x1b3, 0x1b3, 0xff, GENERAL }, /* btr */
	{ 0x1b6, 0x1b8, 0xff, GENERAL }, /* movzx, popcnt */
	{ 0x1ba, 0x1ba, 0xf0, OTHER },	 /* bt to btc, with an immediate */
	{ 0x1bb, 0x1c5, 0xff, GENERAL }, /* btc, bsf, bsr, movsx, xadd, movnti, SSE */
	{ 0x1c6, 0x1c6, 0xff, OTHER },	 /* SSE */
	{ 0x1c7, 0x1c7, 0x02, OTHER },	 /* cmpxchg16b */
	{ 0x1d0, 0x1fe, 0xff, OTHER },	 /* SSE */
	{ 0x200, 0x241, 0xff, OTHER },	 /* SSE */
	{ 0x2c8, 0x2cf, 0xff, OTHER },	 /* SHA */
	{ 0x2f0, 0x2f1, 0xff, GENERAL }, /* movbe, crc32 */
	{ 0x300, 0x3df, 0xff, OTHER },	 /* SSE */
};

static void decode_operand(struct op *op, unsigned long from)
{
	unsigned int base, index;

	if (op->at.modrm) {
		op->modrm = op->bytes[op->at.modrm];
	} else if ((op->opcode & ~7) == MOVABS) {
		op->modrm = MOD_REGISTER | (op->opcode & 7);
	} else { /* The accumulator, if anything. */
		op->modrm = MOD_REGISTER;
		op->rex &= ~REX_B;
	}
	op->is_memory = op->modrm < MOD_REGISTER;
	op->is_relative = (op->modrm & 0xc7) == RBP;
	base = op->modrm;
	if (has_sib(op)) {
		base = op->sib = op->bytes[op->at.modrm + 1];
		index = (op->sib >> 3 & 7) | (op->rex & REX_X ? 8 : 0);
		op->uses = index == RSP ? 0 : 1 << index;
	}
	if (!has_no_base(op))
		op->uses |= 1 << ((base & 7) | (op->rex & REX_B ? 8 : 0));
	op->displacement = read_signed(op->bytes + op->at.displacement, op->at.displacement_size);
	if (op->is_relative)
		op->displacement += from + op->at.size;
}

_Bool kd_op_decode(struct op *op, unsigned long from)
{
	const u8 *at = op->bytes + op->at.opcode;
	_Bool is_fixed = op->at.opcode > MAX_PREFIXES, is_16_bit = 0;

	op->prefixes = op->at.opcode;
	if (op->prefixes && (at[-1] & 0xf0) == REX)
		op->rex = op->bytes[--op->prefixes];
	for (unsigned int i = 0; i < op->prefixes; i++) {
		is_fixed |= op->bytes[i] == 0x67;
		is_16_bit |= op->bytes[i] == 0x66;
	}
	if (at[0] != 0x0f)
		op->opcode = at[0];
	else if (at[1] == 0x38 || at[1] == 0x3a)
		op->opcode = (at[1] == 0x38 ? 0x200 : 0x300) | at[2];
	else
		op->opcode = 0x100 | at[1];
	decode_operand(op, from);
	op->is_push = op->opcode == 0x68 || (op->opcode == 0xff && (reg_of(op) & 7) == 6);

	/* The first three maps of VEX and EVEX have no branch and no system instruction. */
	op->kind = FIXED;
	if (at[0] == 0xc4 || at[0] == 0x62)
		return (at[1] & (at[0] == 0xc4 ? 31 : 7)) - 1U < 3;
	if (at[0] == 0xc5)
		return 1;
	if (op->opcode < 0x40 && (op->opcode & 7) > 5) /* Invalid, or a prefix after REX. */
		return 0;
	for (const struct range *r = ranges; r < ranges + sizeof(ranges) / sizeof(*r); r++) {
		if (op->opcode < r->first || op->opcode > r->last)
			continue;
		if (!is_fixed && !(op->is_push && is_16_bit))
			op->kind = r->kind;
		return r->regs >> (reg_of(op) & 7) & 1;
	}
	return 0;
}

/* The opcode that does with a register what this one does with a wide immediate, or 0. */
unsigned int kd_op_register_form(const struct op *op)
{
	if (op->at.immediate_size < 2 || op->at.immediate + op->at.immediate_size != op->at.size)
		return 0;
	if (op->opcode < 0x40)
		return op->opcode - 4;
	if (op->opcode == 0x81)
		return (op->modrm & 0x38) + 1;
	if (op->opcode == 0xa9 || op->opcode == 0xf7)
		return 0x85;
	if (op->opcode == 0x69)
		return IMUL;
	return op->opcode == 0x68 || op->opcode == 0xc7 || (op->opcode & ~7) == MOVABS ? STORE : 0;
}

/* Is rsp a register operand? A scratch register on the stack would change its value. */
_Bool kd_op_names_rsp(const struct op *op)
{
	_Bool is_ah = op->opcode < 0x100 && !(op->opcode & 1) && !op->rex;

	return (op->kind == GENERAL && reg_of(op) == RSP && !is_ah) ||
	       (!op->is_memory && op->uses == 1 << RSP);
}
