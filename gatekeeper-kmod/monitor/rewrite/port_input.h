/* SPDX-License-Identifier: GPL-2.0 */
/* The `ins` instruction, and the trap that takes its place while keys are on. */
#pragma once

#include "x86/insn.h"

#define OP_INS 0x6c
/* push %ss, which 64-bit mode does not have. As with OP_INS, the next opcode is for wider input. */
#define OP_TRAP 0x16

struct kd_port_input {
	/* The instruction's length, and the size of its operand. Both are 0 if it is no `ins`. */
	u8 size, width;
	bool repeats;
};

/* Decode an `ins` that has this opcode (OP_INS or OP_TRAP). Needs readable code. */
static inline struct kd_port_input kd_decode_port_input(const u8 *code, u8 opcode)
{
	struct kd_port_input found = { .width = sizeof(u32) };
	bool has_rex_w = false;

	for (; found.size < MAX_INSN_SIZE; code++) {
		found.size++;
		if ((*code & ~1) == opcode) {
			found.width = *code == opcode ? 1 : has_rex_w ? sizeof(u32) : found.width;
			return found;
		}
		has_rex_w = (*code & 0xf8) == 0x48;
		switch (*code) {
		case 0xf2 ... 0xf3: /* repne and rep */
			found.repeats = true;
			break;
		case 0x66:
			found.width = sizeof(u16);
			break;
		case 0x26:
		case 0x2e:
		case 0x36:
		case 0x3e:
		case 0x64 ... 0x65: /* segments, which `ins` ignores */
		case 0x40 ... 0x4f: /* REX */
			break;
		default:
			/* With 32-bit addresses, an `ins` cannot reach a page that has a key. */
			return (struct kd_port_input){};
		}
	}
	return (struct kd_port_input){};
}

/* kd_trap_port_input() needs text_mutex and the monitor's rights. Its modules must stay loaded. */
void kd_trap_port_input(const u8 *code, const u8 *end);
bool kd_port_input_refuses(char *refusal);
