// SPDX-License-Identifier: GPL-2.0
/* Emulate a store that is given as data. The CPU works out its results and its flags. */
#include "x86/stores.h"

#define CARRY 0x001UL
#define ARITHMETIC 0x8d5UL

#define RUN(instruction, type, modifier)                                               \
	asm volatile(instruction " %" modifier "[value], %[to]; pushf; pop %[flags]"   \
		     : [to] "+m"(*(type *)store->address), [value] "+r"(store->value), \
		       "+a"(store->ax), [flags] "=r"(flags)                            \
		     :                                                                 \
		     : "memory", "cc")

/* No bit test takes a single byte, so for those `byte` repeats the word's form. */
#define SIZED(instruction, byte_type, byte)              \
	(size == 8   ? ({ RUN(instruction, u64, "q"); }) \
	 : size == 4 ? ({ RUN(instruction, u32, "k"); }) \
	 : size == 2 ? ({ RUN(instruction, u16, "w"); }) \
		     : ({ RUN(instruction, byte_type, byte); }))

#define EITHER(instruction, ...)                                                \
	(store->form & KD_FORM_LOCKED ? SIZED("lock " instruction, __VA_ARGS__) \
				      : SIZED(instruction, __VA_ARGS__))

/* Run the store, and return the flags that it leaves. */
static ulong run(struct kd_store *store)
{
	ulong size = kd_store_size(store), flags = 0;

	switch (store->form % KD_FORM_SIZE) {
	case KD_STORE_MOV:
		SIZED("mov", u8, "b");
		return store->flags;
	case KD_STORE_XCHG:
		SIZED("xchg", u8, "b");
		return store->flags;
	case KD_STORE_ADD:
	case KD_STORE_INC:
	case KD_STORE_XADD:
		EITHER("xadd", u8, "b");
		break;
	case KD_STORE_SUB:
	case KD_STORE_DEC:
		EITHER("sub", u8, "b");
		break;
	case KD_STORE_AND:
		EITHER("and", u8, "b");
		break;
	case KD_STORE_OR:
		EITHER("or", u8, "b");
		break;
	case KD_STORE_XOR:
		EITHER("xor", u8, "b");
		break;
	case KD_STORE_CMPXCHG:
		EITHER("cmpxchg", u8, "b");
		break;
	case KD_STORE_BTS:
		store->value %= 8 * size;
		EITHER("bts", u16, "w");
		break;
	case KD_STORE_BTR:
		store->value %= 8 * size;
		EITHER("btr", u16, "w");
		break;
	}
	return flags;
}

void kd_store_run(struct kd_store *store)
{
	ulong changed = ARITHMETIC, operation = store->form % KD_FORM_SIZE;

	if (operation == KD_STORE_INC || operation == KD_STORE_DEC)
		changed &= ~CARRY;
	if (operation == KD_STORE_BTS || operation == KD_STORE_BTR)
		changed = CARRY;
	store->flags = (store->flags & ~changed) | (run(store) & changed);
}
