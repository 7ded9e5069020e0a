// SPDX-License-Identifier: GPL-2.0
/*
 * Decode the plain and the atomic stores that compilers make, so that one can be emulated with no
 * second exception. The kernel's decoder takes five times the instructions. Any context.
 */
#include "x86/stores.h"

#define LOCK 0xf0
/* What the kernel makes of a lock prefix while it has one CPU. */
#define UNLOCKED 0x3e
#define OPERAND_SIZE 0x66
#define ESCAPE 0x0f
#define VEX2 0xc5
#define VEX3 0xc4
#define EVEX 0x62
#define REX_W 8
#define REX_R 4
#define REX_X 2
#define REX_B 1
#define NONE 0xff
#define NO_INDEX 4
#define HAS_SIB 4
#define NO_BASE 5

enum operand {
	REGISTER,
	/* A register that receives the memory's old value. */
	EXCHANGED,
	/* A register that counts bits from the address. */
	BIT_NUMBER,
	IMMEDIATE,
	SMALL_IMMEDIATE,
	ONE,
};

struct shape {
	u8 operation, operand;
	bool is_byte;
};

static const u8 arithmetic[] = { KD_STORE_ADD, KD_STORE_OR,  NONE,	   NONE,
				 KD_STORE_AND, KD_STORE_SUB, KD_STORE_XOR, NONE };

/* The register that has this number in an instruction. */
ulong *kd_register_at(struct pt_regs *regs, u32 number)
{
#define AT(name) offsetof(struct pt_regs, name)
	static const u8 offsets[] = { AT(ax),  AT(cx),	AT(dx),	 AT(bx), AT(sp),  AT(bp),
				      AT(si),  AT(di),	AT(r8),	 AT(r9), AT(r10), AT(r11),
				      AT(r12), AT(r13), AT(r14), AT(r15) };

	return (void *)regs + offsets[number];
}

/* `digit` is the middle field of the ModRM byte. */
static struct shape shape_of(u32 opcode, u32 digit)
{
	bool is_byte = !(opcode & 1);

	switch (opcode) {
	case 0x00 ... 0x3f:
		return (struct shape){ opcode & 6 ? NONE : arithmetic[opcode >> 3], REGISTER,
				       is_byte };
	case 0x80 ... 0x81:
		return (struct shape){ arithmetic[digit], IMMEDIATE, is_byte };
	case 0x83:
		return (struct shape){ arithmetic[digit], SMALL_IMMEDIATE, false };
	case 0x86 ... 0x87:
		return (struct shape){ KD_STORE_XCHG, EXCHANGED, is_byte };
	case 0x88 ... 0x89:
		return (struct shape){ KD_STORE_MOV, REGISTER, is_byte };
	case 0xc6 ... 0xc7:
		return (struct shape){ digit ? NONE : KD_STORE_MOV, IMMEDIATE, is_byte };
	case 0xfe ... 0xff:
		return (struct shape){ digit > 1 ? NONE
				       : digit	 ? KD_STORE_DEC
						 : KD_STORE_INC,
				       ONE, is_byte };
	case 0x0fab:
		return (struct shape){ KD_STORE_BTS, BIT_NUMBER, false };
	case 0x0fb3:
		return (struct shape){ KD_STORE_BTR, BIT_NUMBER, false };
	case 0x0fba:
		return (struct shape){ digit == 5   ? KD_STORE_BTS
				       : digit == 6 ? KD_STORE_BTR
						    : NONE,
				       SMALL_IMMEDIATE, false };
	case 0x0fb0 ... 0x0fb1:
		return (struct shape){ KD_STORE_CMPXCHG, REGISTER, is_byte };
	case 0x0fc0 ... 0x0fc1:
		return (struct shape){ KD_STORE_XADD, EXCHANGED, is_byte };
	}
	return (struct shape){ .operation = NONE };
}

static long take_number(const u8 **code, u32 size)
{
	const void *at = *code;

	*code += size;
	return size == 1   ? *(const signed char *)at
	       : size == 2 ? *(const short *)at
	       : size	   ? *(const s32 *)at
			   : 0;
}

/* Decode a memory operand's address. If it is rip-relative, the caller must add rip. */
static ulong take_address(const u8 **code, struct pt_regs *regs, u32 rex, u32 modrm)
{
	u32 mode = modrm >> 6, base = modrm & 7;
	ulong address = 0;

	if (base == HAS_SIB) {
		u32 sib = *(*code)++, index = (sib >> 3 & 7) | (rex & REX_X ? 8 : 0);

		address = index == NO_INDEX ? 0 : *kd_register_at(regs, index) << (sib >> 6);
		base = sib & 7;
	}
	if (!mode && base == NO_BASE)
		return address + take_number(code, sizeof(s32));
	return address + *kd_register_at(regs, base | (rex & REX_B ? 8 : 0)) +
	       take_number(code, mode * mode);
}

/* Decode a faulting store; false for other kinds. It has faulted on memory, so it is valid. */
bool kd_store_decode(struct pt_regs *regs, struct kd_faulted *faulted)
{
	const u8 *code = (void *)regs->ip;
	u32 rex, opcode, modrm, number, order = 2;
	struct kd_store *store = &faulted->store;
	struct shape shape;

	for (; *code == LOCK || *code == UNLOCKED || *code == OPERAND_SIZE; code++)
		order = *code == OPERAND_SIZE ? 1 : order;
	rex = *code >> 4 == 4 ? *code++ : 0;
	if ((opcode = *code++) == ESCAPE)
		opcode = ESCAPE << 8 | *code++;
	/* Other opcodes may have no ModRM byte, and the next page may be unmapped. */
	if (shape_of(opcode, 0).operation == NONE && opcode != 0x0fba)
		return false;
	modrm = *code++;
	shape = shape_of(opcode, modrm >> 3 & 7);
	number = (modrm >> 3 & 7) | (rex & REX_R ? 8 : 0);
	order = shape.is_byte ? 0 : rex & REX_W ? 3 : order;
	/* Refuse register destinations, and %ah to %bh or %rsp as the source. */
	if (shape.operation == NONE || modrm >> 6 == 3 ||
	    (shape.operand < IMMEDIATE && (number == 4 || (!order && !rex && number > 4))))
		return false;

	store->address = take_address(&code, regs, rex, modrm);
	store->form = shape.operation + order * KD_FORM_SIZE + KD_FORM_LOCKED;
	store->ax = regs->ax;
	store->flags = regs->flags;
	if (shape.operand < IMMEDIATE)
		store->value = *kd_register_at(regs, number);
	else if (shape.operand == ONE)
		store->value = 1;
	else
		store->value = take_number(
			&code, shape.operand == SMALL_IMMEDIATE ? 1 : 1 << (order < 2 ? order : 2));
	if (shape.operand == BIT_NUMBER) {
		u32 unused = 64 - (8 << order);

		store->address += (long)(store->value << unused) >> (unused + 3) & -(1L << order);
	}
	if ((modrm & 0xc7) == NO_BASE)
		store->address += (ulong)code;
	faulted->receiver = shape.operand == EXCHANGED ? kd_register_at(regs, number) : NULL;
	faulted->length = (ulong)code - regs->ip;
	return true;
}

/* Does this EVEX opcode of the first map store a whole vector? `prefix` is its pp field. */
static bool stores_whole_vector(u32 opcode, u32 prefix)
{
	return opcode == 0x7f || opcode == 0xe7 || opcode == 0x29 || opcode == 0x2b ||
	       (opcode == 0x11 && prefix < 2);
}

/*
 * Find the first byte that a store with a VEX or EVEX prefix writes. The kernel's decoder ignores
 * the register bits in those. False if that byte may stay unwritten, as under a mask, or if the
 * address is not a plain sum.
 */
bool kd_vector_store_locate(struct pt_regs *regs, ulong *address)
{
	const u8 *prefix = (void *)regs->ip;
	const u8 *code = prefix + (*prefix == VEX2 ? 2 : *prefix == VEX3 ? 3 : 4);
	u32 map = *prefix == VEX2 ? 1 : prefix[1] & 7, rex = *prefix == VEX2 ? 0 : ~prefix[1] >> 5;
	u32 opcode, modrm;

	if (*prefix != VEX2 && *prefix != VEX3 && *prefix != EVEX)
		return false;
	opcode = *code++;
	modrm = *code++;
	/* The second map's stores are masked, scattered or narrowed. */
	if (map == 2 || modrm >> 6 == 3 || (modrm & 0xc7) == NO_BASE)
		return false;
	*address = take_address(&code, regs, rex & (REX_X | REX_B), modrm);
	if (*prefix != EVEX)
		return true;
	/* EVEX counts a displacement of one byte in operands. */
	if (modrm >> 6 == 1)
		*address += (signed char)code[-1] * ((16L << (prefix[3] >> 5 & 3)) - 1);
	return !(prefix[3] & 7) &&
	       (modrm >> 6 != 1 || (map == 1 && stores_whole_vector(opcode, prefix[2] & 3)));
}

/* Update the registers as the emulated store would have, and step past it. */
void kd_store_retire(struct pt_regs *regs, const struct kd_faulted *faulted)
{
	regs->ax = faulted->store.ax;
	if (faulted->receiver)
		*faulted->receiver = faulted->store.value;
	regs->flags = faulted->store.flags;
	regs->ip += faulted->length;
}
