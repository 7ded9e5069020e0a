/* SPDX-License-Identifier: GPL-2.0 */
/* The `rep ins` instruction, and the trap that takes its place while keys are on. */
#pragma once

#include "kernel.h"

#define OP_INS 0x6c
#define PREFIX_OPERAND_SIZE 0x66
/* push %ss, which 64-bit mode does not have. As with OP_INS, the next opcode is for wider input. */
#define OP_TRAP 0x16
#define PREFIX_REP 0xf3

/* The operand size, if `code` is a `rep ins` with this opcode (OP_INS or OP_TRAP); otherwise 0. */
static inline u32 width_at(const u8 *code, u8 opcode)
{
	bool has_prefix = false, is_narrow = false;

	for (u32 left = 2; left && (*code == PREFIX_REP || *code == PREFIX_OPERAND_SIZE); left--)
		*(*code++ == PREFIX_REP ? &has_prefix : &is_narrow) = true;
	return !has_prefix || (*code & ~1) != opcode ? 0 : *code == opcode ? 1 : is_narrow ? 2 : 4;
}

/* The length of an instruction that width_at() has recognised. */
static inline u32 length_of(const u8 *code)
{
	return code[1] == PREFIX_REP || code[1] == PREFIX_OPERAND_SIZE ? 3 : 2;
}

/* kd_trap_port_input() needs text_mutex, and the monitor's rights if keys are on. */
void kd_trap_port_input(const u8 *code, const u8 *end);
bool kd_port_input_refuses(char *refusal);
