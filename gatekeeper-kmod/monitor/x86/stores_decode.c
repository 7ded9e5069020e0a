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
#define PP_F3 2
#define PP_F2 3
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

/* The bytes that a vector store writes with no mask, and those of one element; or zeros. */
static struct extent {
	u8 size, element;
} extent_of(u32 map, u32 opcode, u32 prefix, bool is_wide, u32 vector)
{
	u32 word = 4 << is_wide;

	switch (map << 8 | opcode) {
	case 0x111:
		return (struct extent){ prefix < PP_F3 ? vector : 4u << (prefix & 1),
					4 << (prefix & 1) };
	case 0x129:
	case 0x12b:
	case 0x1e7:
		return (struct extent){ vector, word };
	case 0x17f:
		return (struct extent){ vector, prefix == PP_F2 ? 1u << is_wide : word };
	case 0x113:
	case 0x117:
	case 0x1d6:
		return (struct extent){ 8, 8 };
	case 0x17e:
	case 0x316:
		return (struct extent){ word, word };
	case 0x314 ... 0x315:
		return (struct extent){ 1 << (opcode & 1), 1 << (opcode & 1) };
	case 0x191:
		return (struct extent){ (prefix ? 1 : 2) << 2 * is_wide, 1 };
	case 0x1ae:
	case 0x317:
		return (struct extent){ 4, 4 };
	case 0x31d:
		return (struct extent){ vector / 2, 2 };
	case 0x319:
	case 0x339:
		return (struct extent){ 16, word };
	case 0x31b:
	case 0x33b:
		return (struct extent){ 32, word };
	}
	return (struct extent){};
}

/*
 * Find what a store with a VEX or EVEX prefix writes, from its first byte to its last. The kernel's
 * decoder ignores the register bits in those prefixes. Returns the size, which is 0 for an empty
 * mask, for a store by name, and for one that scatters, narrows, or has its mask in a vector.
 */
ulong kd_vector_store_locate(struct pt_regs *regs, u64 (*opmask)(u32 number, bool is_wide),
			     ulong *address)
{
	const u8 *prefix = (void *)regs->ip, *code;
	bool is_short = *prefix == VEX2, is_evex = *prefix == EVEX;
	u32 fields, modrm, mask_number = is_evex ? prefix[3] & 7 : 0, first;
	struct extent extent;
	u64 mask;

	if (!is_short && !is_evex && *prefix != VEX3)
		return 0;
	fields = prefix[is_short ? 1 : 2];
	code = prefix + (is_short ? 2 : is_evex ? 4 : 3);
	extent = extent_of(is_short ? 1 : prefix[1] & 7, *code++, fields & 3,
			   !is_short && fields >> 7,
			   16 << (is_evex ? prefix[3] >> 5 & 3 : fields >> 2 & 1));
	if (!extent.size)
		return 0;
	modrm = *code++;
	if (modrm >> 6 == 3 || (modrm & 0xc7) == NO_BASE)
		return 0;
	*address =
		take_address(&code, regs, is_short ? 0 : ~prefix[1] >> 5 & (REX_X | REX_B), modrm);
	/* EVEX counts a displacement of one byte in operands. */
	if (is_evex && modrm >> 6 == 1)
		*address += (signed char)code[-1] * (extent.size - 1L);
	if (!mask_number)
		return extent.size;
	mask = opmask(mask_number, extent.element < 4) &
	       ~0UL >> (64 - extent.size / extent.element);
	if (!mask)
		return 0;
	first = __builtin_ctzl(mask);
	*address += first * extent.element;
	return (64 - __builtin_clzl(mask) - first) * extent.element;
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
