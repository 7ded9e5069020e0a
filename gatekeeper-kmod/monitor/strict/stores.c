// SPDX-License-Identifier: GPL-2.0
/*
 * Checked stores: the rewriter has turned a store into a call, so that a granted store costs a
 * crossing instead of two exceptions. A store with no grant is done with the caller's rights, and
 * faults as the instruction would have.
 */
#include "x86/stores.h"
#include "pks/cpu.h"
#include "heap/strict/private.h"
#include "judge/strict/edge.h"

/* kofferdam_store has pushed this as far as `flags`, and the stub the rest; see stores.py. */
struct frame {
	ulong address;
	/* One of the registers may hold the packet that the store goes to. */
	ulong kept[13];
	ulong ax, flags, return_address, form, si, value;
};

bool kd_store_gate(struct frame *frame, ulong number);

static void emulate(struct kd_store *store, struct frame *frame)
{
	kd_store_run(store);
	frame->flags = store->flags;
	frame->value = store->value;
	frame->ax = store->ax;
}

/* Read each field once, since another of the compartment's threads can write the frame. */
static struct kd_store read_store(const struct frame *frame)
{
	return (struct kd_store){ READ_ONCE(frame->address), READ_ONCE(frame->form),
				  READ_ONCE(frame->value), READ_ONCE(frame->ax),
				  READ_ONCE(frame->flags) };
}

/* With the core's rights. Returns whether the store has been done. */
bool kd_store_granted(struct frame *frame, const struct kd_activation *activation)
{
	const struct kd_stack *stack = activation->stack;
	const struct kd_sgt_routine *routine;
	struct kd_store store;
	ulong flags, size;
	bool is_granted;

	if (!stack || !kd_is_on_stack(stack, (ulong)frame, sizeof(*frame)))
		return false;
	store = read_store(frame);
	size = kd_store_size(&store);
	if (size == 1 && store.form % KD_FORM_SIZE >= KD_STORE_BTS)
		return false;
	flags = irq_save();
	routine = kd_routine_at(READ_ONCE(frame->return_address), stack->cur_domain);
	is_granted = kd_strict_grants(routine, stack->cur_domain,
				      &(struct pt_regs){ .sp = (ulong)frame }, store.address, size);
	if (is_granted) {
		emulate(&store, frame);
		kd_count(stores);
	}
	irq_restore(flags);
	return is_granted;
}

static bool is_cores(ulong address)
{
	u32 key = address >= page_offset_base ? kd_key_at(address) : KD_KEY_CODE;

	return key == KD_KEY_HEAP || key == KD_KEY_CORE;
}

/* With the caller's rights, in any context. A popf in kofferdam_store puts interrupts back on. */
void kd_store(struct frame *frame)
{
	u64 cur_domain;

	if (frame->form & KD_FORM_PER_CPU) {
		irq_save();
		frame->address += __per_cpu_offset[cpu_number()];
	}
	cur_domain = kd_this_cpu->cur_domain;
	if (!kd_is_strict(cur_domain) || !is_cores(frame->address) ||
	    !kd_store_gate(frame, KD_EXITS + kd_stack_of(cur_domain)->index)) {
		struct kd_store store = read_store(frame);

		emulate(&store, frame);
	}
}
