// SPDX-License-Identifier: GPL-2.0
/* Find the sensitive sequences of lifter/sequences/sensitive.py, except its is_neighbour kinds. */
#include "x86/recode.h"

#define WORD 8
#define EACH(byte) (0x0101010101010101UL * (byte))

/* The length of the sequence that starts here, or 0. */
static unsigned int sequence_at(const unsigned char *at, unsigned long left)
{
	if (left >= 2 && at[0] == 0x0f) {
		unsigned int reg;

		if (at[1] == 0x30 || at[1] == 0x22) /* wrmsr, mov to a control register */
			return 2;
		if (at[1] > 1 || left < 3)
			return 0;
		reg = at[2] >> 3 & 7;
		if (reg == 2 || reg == 3) /* lldt, ltr; on memory only, lgdt and lidt */
			return at[1] == 0 || at[2] < 0xc0 ? 3 : 0;
		return at[1] == 1 && (reg == 6 || at[2] == 0xc6) ? 3 : 0; /* lmsw, wrmsrns */
	}
	/* wrmsrns with an immediate, under VEX and under EVEX */
	if (left >= 5 && at[0] == 0xc4 && (at[1] & 31) == 7 && at[2] == 0x7a && at[3] == 0xf6)
		return (at[4] & 0xf8) == 0xc0 ? 5 : 0;
	if (left >= 6 && at[0] == 0x62 && (at[1] & 7) == 7 && at[2] == 0x7e && at[3] == 0x08)
		return at[4] == 0xf6 && (at[5] & 0xf8) == 0xc0 ? 6 : 0;
	return 0;
}

static unsigned long word_at(const unsigned char *at)
{
	unsigned long word;

	__builtin_memcpy(&word, at, WORD);
	return word;
}

/*
 * Could a sequence start in this word? Reads two bytes past it. A byte of `escape` is zero at 0f
 * before a byte within the mask 33; one of `vex` is zero two bytes before 7a or 7e.
 */
static _Bool is_suspect(const unsigned char *at)
{
	unsigned long escape = (word_at(at) ^ EACH(0x0f)) | (word_at(at + 1) & ~EACH(0x33));
	unsigned long vex = (word_at(at + 2) | EACH(0x04)) ^ EACH(0x7e);

	return (((escape - EACH(1)) & ~escape) | ((vex - EACH(1)) & ~vex)) & EACH(0x80);
}

const unsigned char *kd_find_sequence(const unsigned char *start, const unsigned char *end,
				      unsigned int *size)
{
	while (start < end) {
		for (long words = (end - start - 2) / WORD; words && !is_suspect(start); words--)
			start += WORD;
		for (int i = 0; i < WORD && start < end; i++, start++) {
			unsigned int found = sequence_at(start, end - start);

			if (found) {
				*size = found;
				return start;
			}
		}
	}
	return 0;
}
