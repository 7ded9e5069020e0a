// SPDX-License-Identifier: GPL-2.0
/* Tell code from data in a module with no ORC, by following a function's branches. */
#include "insn.h"

#define STT_OBJECT 1
#define STT_FUNC 2
#define STT_MASK 0xf
/* Only so many bytes of a function are followed. */
#define LARGEST_FUNCTION 32768

/* A bit for each offset in the function at which an instruction starts. Under text_mutex. */
static u8 starts[LARGEST_FUNCTION / 8];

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
	case 0xff: /* jmp through a pointer */
		return (opcode[1] & 0x30) != 0x20;
	}
	return true;
}

/* Is it a direct jump, call or loop? `distance` then gets how far it leads from its own end. */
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

/*
 * The instruction that holds an address, if direct branches lead there from its function's start;
 * or NULL. Needs text_mutex, the monitor's rights, and a module that stays.
 */
const u8 *kd_reached_instruction(const u8 *address)
{
	const struct elf_symbol *function = symbol_around(address, STT_FUNC);
	ulong size = function ? function->size : 0;

	size = size < LARGEST_FUNCTION ? size : LARGEST_FUNCTION;
	memset(starts, 0, sizeof(starts));
	add_start(0, size);
	for (ulong offset = 0, next; offset < size; offset = next) {
		const u8 *code = (const u8 *)function->value + offset;
		struct kd_layout layout;
		long distance;
		ulong end;

		next = offset + 1;
		if (!is_start(offset) || kd_is_probe(code) || !kd_decode_layout(code, &layout))
			continue;
		if (code <= address && address < code + layout.size)
			return code;
		end = offset + layout.size;
		if (falls_through(code + layout.opcode))
			add_start(end, size);
		if (is_branch(code, &layout, &distance) && add_start(end + distance, size))
			next = end + distance < next ? end + distance : next;
	}
	return NULL;
}

/* Does a symbol of its module say that an address in text holds data? */
bool kd_is_named_data(const u8 *address)
{
	return symbol_around(address, STT_OBJECT);
}
