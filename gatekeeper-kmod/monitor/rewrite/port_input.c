// SPDX-License-Identifier: GPL-2.0
/*
 * A CPU may read the port before the store of an `ins` faults, and a second try then loses that
 * input. So no `ins` may meet a key. While keys are on, each `rep ins` has an invalid opcode in
 * place of its own. The monitor then judges the store, and only after that reads the port. The
 * instruction keeps its length, so a kprobe's copy of it traps in the same way.
 */
#include "kernel/kprobes.h"
#include "kernel/modules.h"
#include "events/ring.h"
#include "rewrite/port_input.h"
#include "rewrite/rewrite.h"

#define EACH_BYTE 0x0101010101010101UL

/* The next byte that looks like the prefix of a `rep ins`, or NULL. Needs readable code. */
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
 * Queue a patch, if `prefix` belongs to an `ins` that starts at `instruction`. Returns false if a
 * kprobe is in the way, or the table of patches is full.
 */
static bool trap(const u8 *instruction, const u8 *prefix)
{
	u32 size = length_of(instruction);
	const u8 *opcode = instruction + size - 1;
	struct kd_patch patch;

	if (prefix - instruction > 1 || !width_at(instruction, OP_INS) ||
	    kd_patches_within(opcode, opcode + 1, 0, 0))
		return true;
	/* The patch spans the prefixes too: a kprobe that reaches only them copies all of it. */
	if (kd_is_probed(instruction, size))
		return false;
	kd_patch_init(&patch, (u8 *)instruction, size, KD_PATCH_REWRITE);
	patch.new[size - 1] = OP_TRAP | (*opcode & 1);
	return kd_patch_add(&patch);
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

/* Queue a trap for each `rep ins` in a range of code. A module gets at most one notice. */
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
