// SPDX-License-Identifier: GPL-2.0
/*
 * A CPU may read the port before the store of an `ins` faults, and a second try then loses that
 * input. So no `ins` may meet a key. While keys are on, each one has an invalid opcode in
 * place of its own. The monitor then judges the store, and only after that reads the port. The
 * instruction keeps its length, so a kprobe's copy of it traps in the same way.
 */
#include "kernel/kprobes.h"
#include "kernel/modules.h"
#include "pks/rights.h"
#include "events/ring.h"
#include "rewrite/port_input.h"
#include "rewrite/rewrite.h"
#include "state/copies.h"

#define EACH_BYTE 0x0101010101010101UL

/* The next byte that looks like the opcode of an `ins`, or NULL. */
static const u8 *next_candidate(const u8 *code, const u8 *end)
{
	while (code < end) {
		u64 others = 0;

		if (end - code >= 8)
			others = (*(const u64 *)code & ~EACH_BYTE) ^ OP_INS * EACH_BYTE;
		/* None of these eight bytes is the opcode. */
		if (!((others - EACH_BYTE) & ~others & EACH_BYTE << 7))
			code += sizeof(others);
		else if ((*code++ & ~1) == OP_INS)
			return code - 1;
	}
	return NULL;
}

static void report_untrapped(const u8 *code)
{
	kd_notice("what may be an ins is not trapped at %pS", code);
}

/* Queue a patch, if this instruction is an `ins`. */
static void trap(const u8 *instruction)
{
	u32 size = kd_decode_port_input(instruction, OP_INS).size;
	struct kd_patch patch;

	if (!size || kd_patches_within(instruction, instruction + size, 0, 0))
		return;
	/* The patch spans the prefixes too: a kprobe that reaches only them copies all of it. */
	kd_patch_init(&patch, (u8 *)instruction, size, KD_PATCH_REWRITE);
	patch.new[size - 1] = OP_TRAP | (instruction[size - 1] & 1);
	if (kd_is_probed(instruction, size) || !kd_patch_add(&patch))
		report_untrapped(instruction);
}

/* The instruction that holds `byte`, found by decoding from `start`; or NULL. */
static const u8 *instruction_around(const u8 *byte, const u8 *start)
{
	u8 buffer[MAX_INSN_SIZE];
	struct kd_layout layout;

	for (; start && kd_decode_layout(kd_unprobed(start, buffer), &layout); start += layout.size)
		if (start + layout.size > byte)
			return start;
	return NULL;
}

/*
 * Trap the `ins` that holds a byte, if ORC says that the byte is code; otherwise return false.
 * `last` is the instruction that the previous call found, so that no code is decoded twice.
 */
static bool trap_by_orc(const u8 *byte, const u8 **last)
{
	const struct kd_sgt_module *row = kd_module_at((ulong)byte);
	const u8 *start = kd_orc_boundary(byte);

	if (!start)
		return false;
	/* A redirect can span an ORC boundary, and a checked copy runs in place of what follows it.
	 */
	if (row && kd_redirect_within(kd_loaded(row), (ulong)start, (ulong)byte + 1))
		return true;
	*last = instruction_around(byte, *last > start ? *last : start);
	if (*last)
		trap(*last);
	return *last;
}

static bool may_hide_port_input(const u8 *code, const u8 *end)
{
	for (; (code = next_candidate(code, end)); code++)
		if (!kd_orc_boundary(code))
			return true;
	return false;
}

/* Is the byte before an opcode, or the one before its size prefix, a `rep`? */
static bool follows_rep(const u8 *opcode, const u8 *floor)
{
	for (u32 size = 2; size <= 3 && opcode + 1 - size >= floor; size++) {
		struct kd_port_input found = kd_decode_port_input(opcode + 1 - size, OP_INS);

		if (found.repeats && found.size == size)
			return true;
	}
	return false;
}

/*
 * Where ORC is silent, follow the branches of the module's functions. Any letter l or m in data
 * looks like an `ins` with no `rep`, so that one is trapped only if a branch surely leads to it.
 */
static void trap_in_module(const union module *module, const u8 *start, const u8 *end)
{
	bool lacks_orc = false, has_told = false;
	const u8 *last = NULL;

	for (const u8 *code = start; (code = next_candidate(code, end)); code++) {
		const u8 *instruction;

		if (trap_by_orc(code, &last))
			continue;
		lacks_orc = true;
		if (!follows_rep(code, start))
			continue;
		instruction = kd_reached_instruction(code);
		if (instruction) {
			trap(instruction);
		} else if (!has_told && !kd_is_named_data(code)) {
			report_untrapped(code);
			has_told = true;
		}
	}
	if (lacks_orc)
		kd_visit_reached(module, start, end, may_hide_port_input, trap);
}

/* Queue a trap for each `ins` in a range of code. Those of vmlinux were found offline. */
void kd_trap_port_input(const u8 *code, const u8 *end)
{
#define OPCODE(address) (const u8 *)(address),
	static const u8 *const in_kernel[] = { KD_PORT_INPUTS(OPCODE) NULL };
	const u8 *last = NULL;

	for (const u8 *const *opcode = in_kernel; *opcode; opcode++)
		if (within((ulong)*opcode, code, end))
			trap_by_orc(*opcode, &last);
	/* A module's text is made of whole pages. */
	while (code < end && in_module_area((ulong)code)) {
		const union module *module = kd_module_of((ulong)code);
		const u8 *start = code;

		do
			code = (const u8 *)((ulong)code & PAGE_MASK) + PAGE_SIZE;
		while (code < end && kd_module_of((ulong)code) == module);
		if (module)
			trap_in_module(module, start, code < end ? code : end);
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
		if (kd_decode_port_input(code, OP_INS).size)
			return true;
	}
	return false;
}

/*
 * A kprobe runs a copy of the instructions that it covers, so an `ins` under one cannot be
 * trapped. A kprobe that comes later copies the trap.
 */
bool kd_port_input_refuses(char *refusal)
{
	u32 previous = kofferdam_open_code();
	const union kprobe *probe;

	kd_lock_kprobes();
	if ((probe = kd_find_probe(covers_port_input)))
		snprintf(refusal, KD_REFUSAL_SIZE, "a kprobe is on port input at %pS; remove it",
			 (void *)probe->addr);
	kd_unlock_kprobes();
	kofferdam_close(previous);
	return probe;
}
