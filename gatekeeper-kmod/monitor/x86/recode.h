/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Finding sensitive byte sequences, and encoding an instruction anew without them. This code calls
 * nothing and keeps no state, so it runs in any context, and on the host for tests.
 */
#pragma once

#define KD_LONGEST_SEQUENCE 6
#define KD_SLOT_SIZE 64
#define KD_SLOT_FRAMES 4

/* Offsets in an instruction; 0 if a part is absent. `opcode` is past legacy prefixes and REX. */
struct kd_layout {
	unsigned char size, opcode, modrm;
	unsigned char displacement, displacement_size, immediate, immediate_size;
};

struct kd_slot {
	/* Filled up with int3. The last byte is always one, so no sequence spans two slots. */
	unsigned char code[KD_SLOT_SIZE];
	/*
	 * For ORC: from `offset` on, the stack is `extra` bytes deeper than before the original
	 * instruction or, if `after`, than after it. Offsets ascend from 0; unused rows repeat the
	 * last one.
	 */
	struct {
		unsigned char offset, extra, after;
	} frames[KD_SLOT_FRAMES];
};

/* The first sequence that lies wholly in [start, end), or NULL. `size` gets its length. */
const unsigned char *kd_find_sequence(const unsigned char *start, const unsigned char *end,
				      unsigned int *size);

/*
 * Fill a slot that lies at `to`, so that it does what the instruction at `from` does, jumps to the
 * one after it, and holds no sequence. If any frame has an `extra`, the slot needs a usable stack.
 *
 * On failure, here and below, the slot is all int3. A sequence in the upper bytes of the jump's
 * distance can be cured only by a slot elsewhere: 256 bytes away, or 64 KiB for the top two.
 */
_Bool kd_recode(struct kd_slot *slot, const unsigned char *instruction,
		const struct kd_layout *layout, unsigned long from, unsigned long to);
/* Fill a slot that lies at `to` with a jump to `target` that holds no sequence. */
_Bool kd_recode_jump(struct kd_slot *slot, unsigned long to, unsigned long target);
