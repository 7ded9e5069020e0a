// SPDX-License-Identifier: GPL-2.0
/* Find the parts of an instruction, with the kernel's decoder. */
#include "x86/insn.h"

#define OP_JCC 0x80

/* Needs readable code. The page after the instruction's may be unmapped. */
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

/* The offset in a branch of its 32-bit displacement; 0 for any other instruction. */
u32 kd_distance_field(const u8 *code, const struct kd_layout *layout)
{
	const u8 *opcode = code + layout->opcode;
	bool branches = *opcode == OP_CALL || *opcode == OP_JMP ||
			(*opcode == OP_ESCAPE && (opcode[1] & 0xf0) == OP_JCC);

	return branches && layout->immediate_size == sizeof(s32) ? layout->immediate : 0;
}

/* One of %k1 to %k7. Call only for an instruction that uses it. `is_wide` needs AVX512BW. */
u64 kd_read_opmask(u32 number, bool is_wide)
{
	u64 mask = 0;

#define READ(n)                                                   \
	if (number == n && is_wide)                               \
		asm volatile("kmovq %%k" #n ", %0" : "=r"(mask)); \
	else if (number == n)                                     \
		asm volatile("kmovw %%k" #n ", %k0" : "=r"(mask));
	READ(1) READ(2) READ(3) READ(4) READ(5) READ(6) READ(7) return mask;
}
