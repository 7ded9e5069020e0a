// SPDX-License-Identifier: GPL-2.0
/*
 * A CPU may read the port before the store of an `ins` faults, and a second try then loses that
 * input. So no `ins` may meet a key. While keys are on, each `rep ins` has an invalid opcode in
 * place of its own. The monitor then judges the store, and only after that reads the port. The
 * instruction keeps its length, so a kprobe's copy of it traps in the same way.
 */
#include "kernel/kprobes.h"

#define OP_INS 0x6c
#define PREFIX_OPERAND_SIZE 0x66
/* push %ss, which 64-bit mode does not have. As with OP_INS, the next opcode is for wider input. */
#define OP_TRAP 0x16
#define PREFIX_REP 0xf3
/* The most bytes that are read in one trap, with interrupts off. */
#define MOST_BYTES 256
#define EACH_BYTE 0x0101010101010101UL

/* The operand's bytes, if this is a `rep ins` whose opcode is OP_INS or OP_TRAP, as given; or 0. */
static u32 width_at(const u8 *code, u8 opcode)
{
	bool has_prefix = false, is_narrow = false;

	for (u32 left = 2; left && (*code == PREFIX_REP || *code == PREFIX_OPERAND_SIZE); left--)
		*(*code++ == PREFIX_REP ? &has_prefix : &is_narrow) = true;
	return !has_prefix || (*code & ~1) != opcode ? 0 : *code == opcode ? 1 : is_narrow ? 2 : 4;
}

/* Of an instruction that width_at() has recognised. */
static u32 length_of(const u8 *code)
{
	return code[1] == PREFIX_REP || code[1] == PREFIX_OPERAND_SIZE ? 3 : 2;
}

/* The repeat prefix of the next bytes that look like a `rep ins`, or NULL. Needs readable code. */
static const u8 *next_candidate(const u8 *code, const u8 *end)
{
	while (end - code > 2) {
		u64 others = end - code >= 8 ? *(const u64 *)code ^ PREFIX_REP * EACH_BYTE : 0;

		/* None of these eight bytes is the prefix. */
		if (!((others - EACH_BYTE) & ~others & EACH_BYTE << 7))
			code += sizeof(others);
		else if (*code++ == PREFIX_REP && width_at(code - 1, OP_INS))
			return code - 1;
	}
	return NULL;
}

/*
 * Make a patch pending, if the prefix is that of an `ins` which starts at `instruction`. Returns
 * false if a kprobe is in the way.
 */
static bool trap(const u8 *instruction, const u8 *prefix)
{
	const u8 *opcode = instruction + length_of(instruction) - 1;
	struct kd_patch patch;

	if (prefix - instruction > 1 || !width_at(instruction, OP_INS) ||
	    kd_patches_within(opcode, opcode + 1, 0, 0))
		return true;
	if (kd_is_probed(opcode, 1))
		return false;
	kd_patch_init(&patch, (u8 *)opcode, 1, KD_PATCH_MEND);
	*patch.new = OP_TRAP | (*opcode & 1);
	kd_patch_add(&patch);
	return true;
}

/* The instruction that holds a byte, from one at or before it; or NULL. */
static const u8 *instruction_around(const u8 *byte, const u8 *start)
{
	u8 buffer[MAX_INSN_SIZE];
	struct kd_layout layout;

	for (; start && kd_decode_layout(kd_unprobed(start, buffer), &layout); start += layout.size)
		if (start + layout.size > byte)
			return start;
	return NULL;
}

/* Make a trap pending for each `rep ins` in some code. A module gets at most one notice. */
void kd_trap_port_input(const u8 *code, const u8 *end)
{
	const union module *told = NULL;

	for (; (code = next_candidate(code, end)); code++) {
		const union module *module = kd_module_of((ulong)code);
		const u8 *start = kd_orc_boundary(code) ?: kd_reached_instruction(code);
		const u8 *instruction = instruction_around(code, start);

		if (instruction && trap(instruction, code))
			continue;
		if (module ? module != told && !kd_is_named_data(code) : start != NULL) {
			kd_notice("what may be an ins is not trapped at %pS", code);
			told = module;
		}
	}
}

static bool covers_port_input(const union kprobe *probe)
{
	const u8 *first = (const u8 *)probe->addr;
	u8 buffer[MAX_INSN_SIZE];
	struct kd_layout layout;

	for (const u8 *at = first; at < first + BRANCH_SIZE; at += layout.size) {
		const u8 *code = kd_unprobed(at, buffer);

		if (!kd_decode_layout(code, &layout))
			return false;
		if (width_at(code, OP_INS))
			return true;
	}
	return false;
}

/*
 * A kprobe runs a copy of the instructions that it covers, so a `rep ins` under one cannot be
 * trapped. A kprobe that comes later copies the trap. Call this while keys are off.
 */
bool kd_port_input_refuses(char *refusal)
{
	const union kprobe *probe;

	kd_lock_kprobes();
	if ((probe = kd_find_probe(covers_port_input)))
		snprintf(refusal, KD_REFUSAL_SIZE, "a kprobe is on port input at %pS; remove it",
			 (void *)probe->addr);
	kd_unlock_kprobes();
	return probe;
}

/* The rest runs in the handler of invalid opcodes. This one needs readable code. */
bool kd_is_port_input(const struct pt_regs *regs)
{
	return width_at((const u8 *)regs->ip, OP_TRAP);
}

/* Skip the instruction, if it is such an `ins`. */
bool kd_port_input_drop(struct pt_regs *regs)
{
	u32 previous = kofferdam_open_code();
	bool is_one = kd_is_port_input(regs);

	if (is_one) {
		regs->ip += length_of((const u8 *)regs->ip);
		regs->cx = 0;
	}
	kofferdam_close(previous);
	return is_one;
}

static u32 read_port(u16 port, u32 width)
{
	u32 value = 0;

	if (width == sizeof(u8))
		asm volatile("inb %w1, %b0" : "+a"(value) : "d"(port));
	else if (width == sizeof(u16))
		asm volatile("inw %w1, %w0" : "+a"(value) : "d"(port));
	else
		asm volatile("inl %w1, %0" : "+a"(value) : "d"(port));
	return value;
}

/* KD_STEP means that a compartment may store at an address; anything else, how it goes on. */
static enum kd_outcome judge(struct pt_regs *regs, ulong address, u64 word)
{
	u64 entry = kd_entry_at(address);
	u32 key = kd_key_of(entry), holder = kd_holder_of(entry);

	if (!kd_is_compartment(word) || (long)address >= 0 || !(kd_pkrs_of(word) >> 2 * key & 3) ||
	    (kd_is_tenant(holder) && holder == kd_tenant_of(word)))
		return KD_STEP;
	return kd_judge_fault(regs, PF_WRITE | PF_KEY, address, holder, word);
}

/* Carry out some rounds of the instruction. It runs again until its count is 0. */
enum kd_outcome kd_port_input(struct pt_regs *regs, u64 word)
{
	const u8 *code = (const u8 *)regs->ip;
	u32 width = width_at(code, OP_TRAP), size = length_of(code);

	/* The stores below have the core's rights, and fault as its own would. */
	kofferdam_close(KD_RIGHTS_CORE);
	for (u32 left = MOST_BYTES / width; left && regs->cx; left--, regs->cx--) {
		ulong last = regs->di + width - 1;
		enum kd_outcome outcome = judge(regs, regs->di, word);
		u32 value;

		if (outcome == KD_STEP && (last ^ regs->di) & PAGE_MASK)
			outcome = judge(regs, last & PAGE_MASK, word);
		if (outcome != KD_STEP)
			return outcome;
		value = read_port(regs->dx, width);
		memcpy((void *)regs->di, &value, width);
		regs->di += regs->flags & X86_EFLAGS_DF ? -(long)width : width;
	}
	regs->ip += regs->cx ? 0 : size;
	return KD_RESUME;
}
