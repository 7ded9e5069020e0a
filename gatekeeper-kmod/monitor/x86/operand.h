/* SPDX-License-Identifier: GPL-2.0 */
/* An instruction and its operands, as recode.c needs to know them. */
#pragma once

#include "x86/recode.h"

typedef unsigned char u8;

enum {
	RAX,
	RCX,
	RDX,
	RBX,
	RSP,
	RBP,
	RSI
};
enum {
	REX = 0x40,
	REX_W = 8,
	REX_R = 4,
	REX_X = 2,
	REX_B = 1
};
enum {
	MOD_DISP32 = 0x80,
	MOD_REGISTER = 0xc0
};
enum {
	PUSH = 0x50,
	POP = 0x58,
	STORE = 0x89,
	LOAD = 0x8b,
	LEA = 0x8d,
	NOP = 0x90
};
enum {
	MOVABS = 0xb8,
	INT3 = 0xcc,
	JMP = 0xe9,
	IMUL = 0x1af
};

/* What the reg field of ModRM holds; or that the instruction may only be moved as it is. */
enum kind {
	GENERAL,
	OTHER,
	FIXED
};

struct op {
	const u8 *bytes;
	struct kd_layout at;
	enum kind kind;
	unsigned int opcode, prefixes, rex, modrm, sib;
	/* The registers of the r/m operand, a bit each. */
	unsigned int uses;
	_Bool is_memory, is_relative, is_push;
	/* For a rip-relative operand, this is the absolute address. */
	long displacement;
};

static inline long read_signed(const u8 *bytes, unsigned int size)
{
	unsigned long value = size && bytes[size - 1] & 0x80 ? -1 : 0;

	while (size--)
		value = value << 8 | bytes[size];
	return value;
}

static inline unsigned int reg_of(const struct op *op)
{
	return (op->modrm >> 3 & 7) | (op->rex & REX_R ? 8 : 0);
}

/* mod 0 with rbp as the base means a 32-bit displacement, and no base register. */
static inline _Bool has_no_base(const struct op *op)
{
	return op->modrm >> 6 == 0 && (((op->modrm & 7) == RSP ? op->sib : op->modrm) & 7) == RBP;
}

static inline _Bool has_sib(const struct op *op)
{
	return op->is_memory && (op->modrm & 7) == RSP;
}

/* Fill in the rest from `bytes` and `at`. False if the instruction cannot be moved. */
_Bool kd_op_decode(struct op *op, unsigned long from);
unsigned int kd_op_register_form(const struct op *op);
_Bool kd_op_names_rsp(const struct op *op);
