// SPDX-License-Identifier: GPL-2.0
/*
 * Encode one instruction anew, out of line. Each tactic is written out with a few variations, and
 * the first result that holds no sequence is taken. Only mov, lea, push and pop are added, so the
 * flags are the instruction's own.
 */
#include "x86/recode.h"

typedef unsigned char u8;

#define noinline __attribute__((__noinline__))

#define VARIATIONS 12
#define MAX_NOPS 3
/* With more, a wider encoding could pass the limit of 15 bytes. */
#define MAX_PREFIXES 4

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

/* In the order of trial. The last is the two before it together. */
enum tactic {
	MOVE,
	WIDEN,
	SPLIT_ADDRESS = 2,
	SPLIT_IMMEDIATE = 4,
	SPLIT_BOTH = 6
};

/* What the reg field of ModRM holds; or that the instruction may only be moved as it is. */
enum kind {
	GENERAL,
	OTHER,
	FIXED
};

/*
 * Instructions that do the same wherever they lie. None uses rsi implicitly, only cmpxchg16b uses
 * rbx so, and none with a wide immediate uses rcx so. An opcode's high byte is its map: 1 for 0f,
 * 2 for 0f 38, 3 for 0f 3a. `regs` has a bit for each value allowed in the reg field.
 */
static const struct range {
	unsigned short first, last;
	u8 regs, kind;
} ranges[] = {
	{ 0x000, 0x03d, 0xff, GENERAL }, /* add, or, adc, sbb, and, sub, xor, cmp */
	{ 0x063, 0x063, 0xff, GENERAL }, /* movslq */
	{ 0x068, 0x069, 0xff, GENERAL }, /* push, imul */
	{ 0x06b, 0x06b, 0xff, GENERAL }, /* imul */
	{ 0x080, 0x081, 0xff, OTHER },	 /* the same, with an immediate */
	{ 0x083, 0x083, 0xff, OTHER },	 /* the same */
	{ 0x084, 0x08b, 0xff, GENERAL }, /* test, xchg, mov */
	{ 0x08d, 0x08d, 0xff, GENERAL }, /* lea */
	{ 0x08f, 0x08f, 0x01, FIXED },	 /* pop */
	{ 0x0a0, 0x0a3, 0xff, FIXED },	 /* mov, with a 64-bit address */
	{ 0x0a9, 0x0a9, 0xff, OTHER },	 /* test */
	{ 0x0b8, 0x0c1, 0xff, OTHER },	 /* mov, shifts */
	{ 0x0c6, 0x0c7, 0x01, OTHER },	 /* mov */
	{ 0x0d0, 0x0d3, 0xff, OTHER },	 /* shifts */
	{ 0x0f6, 0x0f7, 0xff, OTHER },	 /* test, not, neg, mul, div */
	{ 0x0fe, 0x0ff, 0x43, OTHER },	 /* inc, dec, push */
	{ 0x10d, 0x10d, 0xff, OTHER },	 /* prefetchw */
	{ 0x110, 0x118, 0xff, OTHER },	 /* SSE, prefetch */
	{ 0x11f, 0x11f, 0xff, OTHER },	 /* nop */
	{ 0x128, 0x12b, 0xff, OTHER },	 /* SSE */
	{ 0x12c, 0x12f, 0xff, GENERAL }, /* SSE, some to a general register */
	{ 0x140, 0x150, 0xff, GENERAL }, /* cmov, movmsk */
	{ 0x151, 0x176, 0xff, OTHER },	 /* SSE */
	{ 0x17c, 0x17f, 0xff, OTHER },	 /* SSE */
	{ 0x190, 0x19f, 0xff, OTHER },	 /* set */
	{ 0x1a3, 0x1a5, 0xff, GENERAL }, /* bt, shld */
	{ 0x1ab, 0x1ad, 0xff, GENERAL }, /* bts, shrd */
	{ 0x1af, 0x1b1, 0xff, GENERAL }, /* imul, cmpxchg */
	{ 0x1b3, 0x1b3, 0xff, GENERAL }, /* btr */
	{ 0x1b6, 0x1b8, 0xff, GENERAL }, /* movzx, popcnt */
	{ 0x1ba, 0x1ba, 0xf0, OTHER },	 /* bt to btc, with an immediate */
	{ 0x1bb, 0x1c5, 0xff, GENERAL }, /* btc, bsf, bsr, movsx, xadd, movnti, SSE */
	{ 0x1c6, 0x1c6, 0xff, OTHER },	 /* SSE */
	{ 0x1c7, 0x1c7, 0x02, OTHER },	 /* cmpxchg16b */
	{ 0x1d0, 0x1fe, 0xff, OTHER },	 /* SSE */
	{ 0x200, 0x241, 0xff, OTHER },	 /* SSE */
	{ 0x2c8, 0x2cf, 0xff, OTHER },	 /* SHA */
	{ 0x2f0, 0x2f1, 0xff, GENERAL }, /* movbe, crc32 */
	{ 0x300, 0x3df, 0xff, OTHER },	 /* SSE */
};

struct op {
	const u8 *bytes;
	struct kd_layout at;
	enum kind kind;
	unsigned int opcode, prefixes, rex, modrm, sib;
	/* The registers of the r/m operand, a bit each. */
	unsigned int uses;
	_Bool is_memory, is_relative, is_push;
	/* If it is relative to rip, the address that it leads to. */
	long displacement;
};

struct writer {
	struct kd_slot *slot;
	unsigned long to;
	unsigned int size, frames, depth;
	_Bool failed;
};

static long read_signed(const u8 *bytes, unsigned int size)
{
	unsigned long value = size && bytes[size - 1] & 0x80 ? -1 : 0;

	while (size--)
		value = value << 8 | bytes[size];
	return value;
}

static unsigned int reg_of(const struct op *op)
{
	return (op->modrm >> 3 & 7) | (op->rex & REX_R ? 8 : 0);
}

/* mod 0 with rbp as the base means a 32-bit displacement, and no base register. */
static _Bool has_no_base(const struct op *op)
{
	return op->modrm >> 6 == 0 && (((op->modrm & 7) == RSP ? op->sib : op->modrm) & 7) == RBP;
}

static _Bool has_sib(const struct op *op)
{
	return op->is_memory && (op->modrm & 7) == RSP;
}

static void decode_operand(struct op *op, unsigned long from)
{
	unsigned int base, index;

	if (op->at.modrm) {
		op->modrm = op->bytes[op->at.modrm];
	} else if ((op->opcode & ~7) == MOVABS) {
		op->modrm = MOD_REGISTER | (op->opcode & 7);
	} else { /* The accumulator, if anything. */
		op->modrm = MOD_REGISTER;
		op->rex &= ~REX_B;
	}
	op->is_memory = op->modrm < MOD_REGISTER;
	op->is_relative = (op->modrm & 0xc7) == RBP;
	base = op->modrm;
	if (has_sib(op)) {
		base = op->sib = op->bytes[op->at.modrm + 1];
		index = (op->sib >> 3 & 7) | (op->rex & REX_X ? 8 : 0);
		op->uses = index == RSP ? 0 : 1 << index;
	}
	if (!has_no_base(op))
		op->uses |= 1 << ((base & 7) | (op->rex & REX_B ? 8 : 0));
	op->displacement = read_signed(op->bytes + op->at.displacement, op->at.displacement_size);
	if (op->is_relative)
		op->displacement += from + op->at.size;
}

static _Bool decode(struct op *op, unsigned long from)
{
	const u8 *at = op->bytes + op->at.opcode;
	_Bool is_fixed = op->at.opcode > MAX_PREFIXES, is_16_bit = 0;

	op->prefixes = op->at.opcode;
	if (op->prefixes && (at[-1] & 0xf0) == REX)
		op->rex = op->bytes[--op->prefixes];
	for (unsigned int i = 0; i < op->prefixes; i++) {
		is_fixed |= op->bytes[i] == 0x67;
		is_16_bit |= op->bytes[i] == 0x66;
	}
	if (at[0] != 0x0f)
		op->opcode = at[0];
	else if (at[1] == 0x38 || at[1] == 0x3a)
		op->opcode = (at[1] == 0x38 ? 0x200 : 0x300) | at[2];
	else
		op->opcode = 0x100 | at[1];
	decode_operand(op, from);
	op->is_push = op->opcode == 0x68 || (op->opcode == 0xff && (reg_of(op) & 7) == 6);

	/* The first three maps of VEX and EVEX have no branch and no system instruction. */
	op->kind = FIXED;
	if (at[0] == 0xc4 || at[0] == 0x62)
		return (at[1] & (at[0] == 0xc4 ? 31 : 7)) - 1U < 3;
	if (at[0] == 0xc5)
		return 1;
	if (op->opcode < 0x40 && (op->opcode & 7) > 5) /* Invalid, or a prefix after REX. */
		return 0;
	for (const struct range *r = ranges; r < ranges + sizeof(ranges) / sizeof(*r); r++) {
		if (op->opcode < r->first || op->opcode > r->last)
			continue;
		if (!is_fixed && !(op->is_push && is_16_bit))
			op->kind = r->kind;
		return r->regs >> (reg_of(op) & 7) & 1;
	}
	return 0;
}

/* The opcode that does with a register what this one does with a wide immediate, or 0. */
static unsigned int register_form(const struct op *op)
{
	if (op->at.immediate_size < 2 || op->at.immediate + op->at.immediate_size != op->at.size)
		return 0;
	if (op->opcode < 0x40)
		return op->opcode - 4;
	if (op->opcode == 0x81)
		return (op->modrm & 0x38) + 1;
	if (op->opcode == 0xa9 || op->opcode == 0xf7)
		return 0x85;
	if (op->opcode == 0x69)
		return IMUL;
	return op->opcode == 0x68 || op->opcode == 0xc7 || (op->opcode & ~7) == MOVABS ? STORE : 0;
}

/* Is rsp a register operand? A scratch register on the stack would change its value. */
static _Bool names_rsp(const struct op *op)
{
	_Bool is_ah = op->opcode < 0x100 && !(op->opcode & 1) && !op->rex;

	return (op->kind == GENERAL && reg_of(op) == RSP && !is_ah) ||
	       (!op->is_memory && op->uses == 1 << RSP);
}

static _Bool applies(const struct op *op, enum tactic tactic)
{
	if (tactic == MOVE)
		return 1;
	if (op->kind == FIXED)
		return 0;
	if (tactic == WIDEN)
		return op->at.displacement_size == 1;
	return !names_rsp(op) && (!(tactic & SPLIT_ADDRESS) || op->is_memory) &&
	       (!(tactic & SPLIT_IMMEDIATE) || register_form(op));
}

static noinline void put(struct writer *out, u8 byte)
{
	if (out->size < KD_SLOT_SIZE - 1)
		out->slot->code[out->size++] = byte;
	else
		out->failed = 1;
}

static noinline void put_bytes(struct writer *out, const u8 *bytes, unsigned int size)
{
	while (size--)
		put(out, *bytes++);
}

#define PUT(out, ...) put_bytes(out, (const u8[]){ __VA_ARGS__ }, sizeof((u8[]){ __VA_ARGS__ }))

static void put_32(struct writer *out, long value)
{
	out->failed |= value != (int)value;
	put_bytes(out, (const u8 *)&value, 4);
}

/* `rest` bytes of the instruction follow the field. */
static void put_distance(struct writer *out, unsigned long target, unsigned int rest)
{
	put_32(out, target - (out->to + out->size + 4 + rest));
}

/* From here on, the stack is at the writer's depth. */
static noinline void mark_frame(struct writer *out, _Bool after)
{
	for (unsigned int i = out->frames++; i < KD_SLOT_FRAMES; i++) {
		out->slot->frames[i].offset = out->size;
		out->slot->frames[i].extra = out->depth;
		out->slot->frames[i].after = after;
	}
}

static void put_push(struct writer *out, unsigned int reg)
{
	put(out, PUSH | reg);
	out->depth += 8;
	mark_frame(out, 0);
}

/* The original r/m operand, less `less`, and with 32 bits for any displacement. */
static void put_operand(struct writer *out, const struct op *op, unsigned int reg, long less,
			unsigned int rest)
{
	unsigned int mod = op->is_memory && !has_no_base(op) ? MOD_DISP32 : op->modrm & 0xc0;

	put(out, mod | (reg & 7) << 3 | (op->modrm & 7));
	if (has_sib(op))
		put(out, op->sib);
	if (op->is_relative)
		put_distance(out, op->displacement - less, rest);
	else if (op->is_memory)
		put_32(out, op->displacement - less + (op->uses & 1 << RSP ? out->depth : 0));
}

/* The bytes that follow the r/m operand. */
static unsigned int rest_of(const struct op *op)
{
	return op->at.size - (op->at.modrm + 1 + has_sib(op) + op->at.displacement_size);
}

static void put_rest(struct writer *out, const struct op *op)
{
	put_bytes(out, op->bytes + op->at.size - rest_of(op), rest_of(op));
}

static void put_moved(struct writer *out, const struct op *op, _Bool widen)
{
	if (!widen && !op->is_relative) {
		put_bytes(out, op->bytes, op->at.size);
		return;
	}
	put_bytes(out, op->bytes, op->at.modrm);
	put_operand(out, op, reg_of(op), 0, rest_of(op));
	put_rest(out, op);
}

/* The original prefixes, before another REX and opcode. */
static void put_opcode(struct writer *out, const struct op *op, u8 rex, unsigned int opcode)
{
	put_bytes(out, op->bytes, op->prefixes);
	if (rex)
		put(out, REX | rex);
	if (opcode >= 0x100)
		put(out, 0x0f);
	if (opcode >= 0x200)
		put(out, opcode < 0x300 ? 0x38 : 0x3a);
	put(out, opcode);
}

/* Load value as 9x + part. Unlike a plain sum, that lets `part` change all eight bytes of x. */
static void put_constant(struct writer *out, unsigned int reg, long value, long part)
{
	const unsigned long inverse_of_9 = 0x8e38e38e38e38e39;
	unsigned long x = (value - part) * inverse_of_9;

	PUT(out, REX | REX_W, MOVABS | reg);
	put_bytes(out, (const u8 *)&x, sizeof(x));
	PUT(out, REX | REX_W, LEA, MOD_DISP32 | reg << 3 | RSP, 3 << 6 | reg << 3 | reg);
	put_32(out, part);
}

/* ORC never names these three. */
static unsigned int pick_scratch(struct writer *out, unsigned int taken)
{
	out->failed |= taken & 1 << RSI && taken & 1 << RBX && taken & 1 << RCX;
	return !(taken & 1 << RSI) ? RSI : !(taken & 1 << RBX) ? RBX : RCX;
}

/* Carry the address, the immediate or both in scratch registers, loaded less `part`. */
static void put_split(struct writer *out, const struct op *op, enum tactic tactic, long part)
{
	_Bool by_address = tactic & SPLIT_ADDRESS, by_value = tactic & SPLIT_IMMEDIATE;
	unsigned int opcode = op->opcode, rex = op->rex, reg = reg_of(op);
	/* The address is taken first, so its register may be one of the operand's own. */
	unsigned int address = pick_scratch(out, 1 << reg), value = address;

	if (by_value)
		value = pick_scratch(out, (by_address ? 1U << address : op->uses) |
						  (op->kind == GENERAL) << reg);
	/* A push's first word is the place for its result. */
	if (op->is_push || tactic == SPLIT_BOTH)
		put_push(out, address);
	put_push(out, value);
	if (by_address) {
		/* Towards zero, so that the remainder fits. */
		if ((long)(op->displacement - (op->is_relative ? out->to : 0)) < 0)
			part = -part;
		PUT(out, REX | REX_W | (rex & (REX_X | REX_B)), LEA);
		put_operand(out, op, address, part, 0);
		rex &= ~(REX_X | REX_B);
	}
	if (by_value) {
		put_constant(out, value,
			     read_signed(op->bytes + op->at.immediate, op->at.immediate_size),
			     part);
		opcode = register_form(op);
		rex &= ~REX_R;
		reg = value;
	} else if (op->is_push) {
		opcode = LOAD;
		rex = REX_W;
		reg = value;
	}

	if (by_address) {
		put_opcode(out, op, rex, opcode);
		put(out, MOD_DISP32 | (reg & 7) << 3 | address);
		put_32(out, part);
		if (!by_value)
			put_rest(out, op);
	} else if (!op->is_push) {
		put_opcode(out, op, rex, opcode);
		put_operand(out, op, reg, 0, 0);
	}
	if (op->opcode == 0x69 && by_value) { /* The product is in the scratch register. */
		put_opcode(out, op, op->rex & (REX_W | REX_R), LOAD);
		put(out, MOD_REGISTER | (op->modrm & 0x38) | value);
	}

	if (tactic == SPLIT_BOTH) { /* Two pops would take one frame too many. */
		PUT(out, REX | REX_W, LOAD, value << 3 | RSP, 0x24);
		PUT(out, REX | REX_W, LOAD, 0x40 | address << 3 | RSP, 0x24, 8);
		PUT(out, REX | REX_W, LEA, 0x40 | RSP << 3 | RSP, 0x24, 16);
	} else {
		if (op->is_push)
			PUT(out, REX | REX_W, STORE, 0x40 | value << 3 | RSP, 0x24, 8);
		else
			mark_frame(out, 1);
		put(out, POP | value);
	}
	out->depth = 0;
}

/* Leading nops change every distance. */
static void begin(struct writer *out, unsigned int nops)
{
	out->size = out->frames = out->depth = out->failed = 0;
	__builtin_memset(out->slot->code, INT3, KD_SLOT_SIZE);
	mark_frame(out, 0);
	while (nops--)
		put(out, NOP);
}

static _Bool finish(struct writer *out, unsigned long target)
{
	const u8 *code = out->slot->code;
	unsigned int size;

	put(out, JMP);
	put_distance(out, target, 0);
	return !out->failed && !kd_find_sequence(code, code + KD_SLOT_SIZE, &size);
}

static _Bool refuse(struct writer *out)
{
	begin(out, 0);
	return 0;
}

_Bool kd_recode(struct kd_slot *slot, const unsigned char *instruction,
		const struct kd_layout *layout, unsigned long from, unsigned long to)
{
	static const u8 tactics[] = { MOVE, WIDEN, SPLIT_ADDRESS, SPLIT_IMMEDIATE, SPLIT_BOTH };
	struct op op = { .bytes = instruction, .at = *layout };
	struct writer out = { .slot = slot, .to = to };

	if (!decode(&op, from))
		return refuse(&out);
	for (const u8 *tactic = tactics; tactic < tactics + sizeof(tactics); tactic++) {
		for (unsigned int i = 0; i < VARIATIONS && applies(&op, *tactic); i++) {
			begin(&out, i % (MAX_NOPS + 1));
			if (*tactic <= WIDEN)
				put_moved(&out, &op, *tactic == WIDEN);
			else
				put_split(&out, &op, *tactic, (i + 1) * 0x01010101L);
			mark_frame(&out, 1);
			if (finish(&out, from + layout->size))
				return 1;
		}
	}
	return refuse(&out);
}

_Bool kd_recode_jump(struct kd_slot *slot, unsigned long to, unsigned long target)
{
	struct writer out = { .slot = slot, .to = to };

	for (unsigned int nops = 0; nops <= MAX_NOPS; nops++) {
		begin(&out, nops);
		if (finish(&out, target))
			return 1;
	}
	return refuse(&out);
}
