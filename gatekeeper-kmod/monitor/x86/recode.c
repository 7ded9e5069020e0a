// SPDX-License-Identifier: GPL-2.0
/*
 * Encode one instruction anew, out of line. Each tactic is written out with a few variations, and
 * the first result that holds no sequence is taken. Only mov, lea, push and pop are added, so the
 * flags are the instruction's own.
 */
#include "x86/operand.h"

#define noinline __attribute__((__noinline__))

#define VARIATIONS 12
#define MAX_NOPS 3

/* Tactics, in the order in which they are tried. */
enum tactic {
	MOVE,
	WIDEN,
	SPLIT_ADDRESS = 2,
	SPLIT_IMMEDIATE = 4,
	SPLIT_BOTH = 6
};

struct writer {
	struct kd_slot *slot;
	unsigned long to;
	unsigned int size, frames, depth;
	_Bool failed;
};

static _Bool applies(const struct op *op, enum tactic tactic)
{
	if (tactic == MOVE)
		return 1;
	if (op->kind == FIXED)
		return 0;
	if (tactic == WIDEN)
		return op->at.displacement_size == 1;
	return !kd_op_names_rsp(op) && (!(tactic & SPLIT_ADDRESS) || op->is_memory) &&
	       (!(tactic & SPLIT_IMMEDIATE) || kd_op_register_form(op));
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

/* Write a rip-relative displacement. `rest` bytes of the instruction follow it. */
static void put_distance(struct writer *out, unsigned long target, unsigned int rest)
{
	put_32(out, target - (out->to + out->size + 4 + rest));
}

/* Record for ORC that from this offset on, the stack is `out->depth` bytes deeper. */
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

/* Write the original r/m operand, minus `less`, with 32 bits for any displacement. */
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

/* How many bytes of the instruction follow the r/m operand. */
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

/* Write the original prefixes, then a new REX and opcode. */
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

/* Pick rsi, rbx or rcx as a scratch register: ORC never names these three. */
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
	/* For a push, the first word pushed is where its result will go. */
	if (op->is_push || tactic == SPLIT_BOTH)
		put_push(out, address);
	put_push(out, value);
	if (by_address) {
		/* Move the displacement towards zero, so that the remainder fits. */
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
		opcode = kd_op_register_form(op);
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

/* Start the slot afresh. Leading nops change every displacement in it. */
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

	if (!kd_op_decode(&op, from))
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
