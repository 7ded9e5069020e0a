// SPDX-License-Identifier: GPL-2.0
/*
 * An ftrace trampoline loads its ftrace_ops from its own page, which would fault on every traced
 * call. So the load becomes a jump to the unused end of that page, where the value is an immediate.
 */
#include "x86/insn.h"
#include "text/adapt.h"

#define LOAD_SIZE 7
#define OP_MOVABS_RDX 0xba48

struct jump {
	u8 opcode;
	s32 distance;
} __attribute__((packed));

struct detour {
	u16 movabs;
	const union ftrace_ops *ops;
	struct jump back;
	u8 original[sizeof(struct jump)];
} __attribute__((packed));

extern char ftrace_caller[], ftrace_caller_op_ptr[];
extern char ftrace_regs_caller[], ftrace_regs_caller_op_ptr[];
extern struct list_head ftrace_ops_trampoline_list;

static struct jump jump(const void *from, const void *to)
{
	return (struct jump){ OP_JMP, to - from - sizeof(struct jump) };
}

/* Is this `mov X(%rip), %rdx` of the trampoline's own pointer? */
static bool loads_ops(const u8 *load, const union ftrace_ops *ops)
{
	static const u8 opcode[] = { 0x48, 0x8b, 0x15 };
	const u8 *slot = load + LOAD_SIZE + *(const s32 *)(load + sizeof(opcode));

	return !memcmp(load, opcode, sizeof(opcode)) &&
	       (ulong)slot - ops->trampoline < ops->trampoline_size && *(void **)slot == ops;
}

static void adapt_load(u8 *load, const union ftrace_ops *ops, bool on)
{
	struct detour *detour = (struct detour *)(ops->trampoline + PAGE_SIZE) - 1;
	struct jump away = jump(load, detour);

	if (on && loads_ops(load, ops)) {
		struct detour new = {
			OP_MOVABS_RDX, ops, jump(&detour->back, load + LOAD_SIZE), {}
		};

		memcpy(new.original, load, sizeof(new.original));
		text_poke(detour, &new, sizeof(new));
		text_poke_bp(load, &away, sizeof(away), NULL);
	} else if (!on && !memcmp(load, &away, sizeof(away))) {
		/* The detour itself stays, since a preempted task may be in it. */
		text_poke_bp(load, detour->original, sizeof(away), &away);
	}
}

/* Needs ftrace_lock, and code readable. */
void kd_trampoline_adapt(const union ftrace_ops *ops, bool on)
{
	u8 *code = (u8 *)ops->trampoline;

	/* Some trampolines are static, and BPF's are not copies of ftrace's caller. */
	if (!in_module_area(ops->trampoline) || !ops->trampoline_size ||
	    ops->trampoline % PAGE_SIZE || ops->trampoline_size > PAGE_SIZE - sizeof(struct detour))
		return;
	mutex_lock(&text_mutex);
	adapt_load(code + (ftrace_caller_op_ptr - ftrace_caller), ops, on);
	adapt_load(code + (ftrace_regs_caller_op_ptr - ftrace_regs_caller), ops, on);
	mutex_unlock(&text_mutex);
}

/* No page has a key when this runs. */
void kd_trampolines_adapt(bool on)
{
	mutex_lock(&ftrace_lock);
	kd_list_for_each(ops, const union ftrace_ops, &ftrace_ops_trampoline_list, list)
		kd_trampoline_adapt(ops, on);
	mutex_unlock(&ftrace_lock);
}
