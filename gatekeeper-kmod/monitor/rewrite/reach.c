// SPDX-License-Identifier: GPL-2.0
/* Tell code from data in a module with no ORC, by following a function's branches. */
#include "kernel/kprobes.h"
#include "kernel/modules.h"
#include "rewrite/rewrite.h"

#define STT_OBJECT 1
#define STT_FUNC 2
#define STT_MASK 0xf
/* Only so many bytes of a function are followed. */
#define LARGEST_FUNCTION 32768

/* A bit for each offset in the function at which an instruction starts. Under text_mutex. */
static u8 starts[LARGEST_FUNCTION / 8];

struct walk {
	/* Stop at the instruction that holds this address. */
	const u8 *wanted;
	/* If set, this is called for each instruction on the way. */
	void (*visit)(const u8 *instruction);
	/* What follows a jump or a return counts as reached too. */
	bool past_jumps;
	/* Set if the function jumps through a pointer. */
	bool has_table;
};

static const struct elf_symbol *symbol_around(const u8 *address, u8 type)
{
	const union module *module = kd_module_of((ulong)address);
	const union mod_kallsyms *table = module ? module->kallsyms : NULL;

	if (!table)
		return NULL;
	kd_for_each(symbol, table->symtab, table->symtab + table->num_symtab)
		if ((symbol->info & STT_MASK) == type &&
		    (ulong)address - symbol->value < symbol->size)
			return symbol;
	return NULL;
}

static bool is_start(ulong offset)
{
	return starts[offset / 8] >> offset % 8 & 1;
}

/* Mark an instruction's start. False if it is outside the function, or was marked already. */
static bool add_start(ulong offset, ulong size)
{
	if (offset >= size || is_start(offset))
		return false;
	starts[offset / 8] |= 1 << offset % 8;
	return true;
}

static bool is_indirect_jump(const u8 *opcode)
{
	return *opcode == 0xff && (opcode[1] & 0x30) == 0x20;
}

static bool falls_through(const u8 *opcode)
{
	switch (*opcode) {
	case 0xc2 ... 0xc3: /* ret */
	case 0xca ... 0xcc: /* lret and int3 */
	case 0xcf:	    /* iret */
	case 0xe9:
	case 0xeb: /* jmp */
		return false;
	case 0x0f: /* ud2 */
		return opcode[1] != 0x0b;
	}
	return !is_indirect_jump(opcode);
}

/* Is this a direct jump, call or loop? If so, `distance` gets its displacement. */
static bool is_branch(const u8 *code, const struct kd_layout *layout, long *distance)
{
	const u8 *opcode = code + layout->opcode, *field = code + layout->immediate;

	if ((*opcode & 0xf0) == 0x70 || (*opcode & 0xfc) == 0xe0 || *opcode == 0xeb)
		*distance = (signed char)*field;
	else if (kd_distance_field(code, layout))
		*distance = *(const s32 *)field;
	else
		return false;
	return true;
}

/* Follow a function's branches to the wanted instruction; NULL if none leads there. */
static const u8 *follow(const struct elf_symbol *function, struct walk *walk)
{
	ulong size = function->size < LARGEST_FUNCTION ? function->size : LARGEST_FUNCTION;

	memset(starts, 0, (size + 7) / 8);
	add_start(0, size);
	for (ulong offset = 0, next; offset < size; offset = next) {
		const u8 *at = (const u8 *)function->value + offset, *code;
		u8 buffer[MAX_INSN_SIZE];
		struct kd_layout layout;
		bool branches, skips_data;
		long distance = 0;
		ulong end;

		next = offset + 1;
		if (!is_start(offset) || !kd_decode_layout(code = kd_unprobed(at, buffer), &layout))
			continue;
		if (within((ulong)walk->wanted, at, at + layout.size))
			return at;
		if (walk->visit)
			walk->visit(at);
		end = offset + layout.size;
		walk->has_table |= is_indirect_jump(code + layout.opcode);
		branches = is_branch(code, &layout, &distance);
		/* A call further into the same function can be a way to push the address of data.
		 */
		skips_data = walk->visit && code[layout.opcode] == OP_CALL && distance > 0 &&
			     end + distance < size;
		if (walk->past_jumps || (falls_through(code + layout.opcode) && !skips_data))
			add_start(end, size);
		if (branches && add_start(end + distance, size))
			next = end + distance < next ? end + distance : next;
	}
	return NULL;
}

/*
 * The instruction that holds an address, if control can get there from its function's start; or
 * NULL. A jump table's cases are assumed to lie after the function's other jumps. Needs text_mutex
 * and the monitor's rights, and the module must stay loaded.
 */
const u8 *kd_reached_instruction(const u8 *address)
{
	const struct elf_symbol *function = symbol_around(address, STT_FUNC);
	struct walk walk = { .wanted = address };
	const u8 *found = function ? follow(function, &walk) : NULL;

	walk.past_jumps = true;
	return !found && walk.has_table ? follow(function, &walk) : found;
}

/*
 * Visit each instruction that direct branches lead to, in those of a module's functions that lie in
 * a range and that `matters` picks. Needs the same as kd_reached_instruction(), and may sleep.
 */
void kd_visit_reached(const union module *module, const u8 *start, const u8 *end,
		      bool (*matters)(const u8 *start, const u8 *end),
		      void (*visit)(const u8 *instruction))
{
	const union mod_kallsyms *table = module->kallsyms;

	kd_for_each(symbol, table->symtab, table->symtab + table->num_symtab) {
		const u8 *code = (const u8 *)symbol->value;

		if ((symbol->info & STT_MASK) == STT_FUNC && within((ulong)code, start, end) &&
		    symbol->size <= (ulong)(end - code) && matters(code, code + symbol->size)) {
			follow(symbol, &(struct walk){ .visit = visit });
			kd_yield();
		}
	}
}

/* Does a symbol of its module say that an address in text holds data? */
bool kd_is_named_data(const u8 *address)
{
	return symbol_around(address, STT_OBJECT);
}
