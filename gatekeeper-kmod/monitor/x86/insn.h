/* SPDX-License-Identifier: GPL-2.0 */
/* The kernel's instruction decoder. */
#pragma once

#include "kernel.h"
#include "x86/recode.h"

#define MAX_INSN_SIZE 15
#define X86_EFLAGS_DF 0x400

#define OP_CALL 0xe8
#define OP_JMP 0xe9
#define OP_INT3 0xcc
#define BRANCH_SIZE 5
#define OP_ESCAPE 0x0f
#define OP_XCHG 0x87
#define OP_FIRST_STRING 0xa4
#define OP_MOVS 0xa4
#define OP_STOS 0xaa
#define OP_LAST_STRING 0xaf
/* Two-byte opcodes, as they lie in memory. */
#define OP_BTS 0xab0f
#define OP_BTR 0xb30f
#define OP_BTC 0xbb0f

union insn {
	BYTES(SIZE__insn);
	MEMBER(insn, length, u8);
	MEMBER(insn, opnd_bytes, u8);
	MEMBER(insn, addr_bytes, u8);
};

#define BYTES_AT(insn, field) ((u8)(insn).bytes[(field) + OFFSET__insn_field__nbytes])

int insn_decode(union insn *insn, const void *code, int size, int mode);
bool insn_has_rep_prefix(union insn *insn);
int insn_get_modrm_reg_off(union insn *insn, struct pt_regs *regs);
void *insn_get_addr_ref(union insn *insn, struct pt_regs *regs);

/* insn.c */
bool kd_decode_layout(const u8 *code, struct kd_layout *layout);
u32 kd_distance_field(const u8 *code, const struct kd_layout *layout);
u64 kd_read_opmask(u32 number, bool is_wide);

static inline u32 opcode_of(const union insn *insn)
{
	return *(u32 *)(insn->bytes + OFFSET__insn__opcode__value);
}

/* The reg field of the ModRM byte: the "/digit" of Intel's manual. */
static inline u32 digit_of(const union insn *insn)
{
	return *(u8 *)(insn->bytes + OFFSET__insn__modrm__value) >> 3 & 7;
}

static inline u32 register_number_of(const union insn *insn)
{
	return digit_of(insn) | (insn->bytes[OFFSET__insn__rex_prefix__value] & 4) << 1;
}

static inline ulong *register_operand(union insn *insn, struct pt_regs *regs)
{
	int offset = insn_get_modrm_reg_off(insn, regs);

	return offset < 0 ? NULL : (void *)regs + offset;
}
