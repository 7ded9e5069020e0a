// SPDX-License-Identifier: GPL-2.0
/*
 * Checked stores: the rewriter has turned an instruction into a call, so that a granted one costs
 * a crossing, and not two exceptions. One that has no grant is done with the caller's rights, and
 * faults as the instruction would have.
 */
#include "monitor.h"

#define CARRY 0x001UL
#define ARITHMETIC 0x8d5UL

/* kofferdam_store has pushed this as far as `flags`, and the stub the rest; see stores.py. */
struct frame {
	ulong address;
	/* One of the registers may hold the packet that the store goes to. */
	ulong kept[13];
	ulong ax, flags, return_address, form, si, value;
};

struct store {
	ulong address, form, value, ax, flags;
};

bool kd_store_gate(struct frame *frame, ulong number);

#define RUN(instruction, type, modifier)                                               \
	asm volatile(instruction " %" modifier "[value], %[to]; pushf; pop %[flags]"   \
		     : [to] "+m"(*(type *)store->address), [value] "+r"(store->value), \
		       "+a"(store->ax), [flags] "=r"(flags)                            \
		     :                                                                 \
		     : "memory", "cc")

/* No bit test takes a single byte, so for those `byte` repeats the word's form. */
#define SIZED(instruction, byte_type, byte)              \
	(size == 8   ? ({ RUN(instruction, u64, "q"); }) \
	 : size == 4 ? ({ RUN(instruction, u32, "k"); }) \
	 : size == 2 ? ({ RUN(instruction, u16, "w"); }) \
		     : ({ RUN(instruction, byte_type, byte); }))

#define EITHER(instruction, ...)                                                \
	(store->form & KD_FORM_LOCKED ? SIZED("lock " instruction, __VA_ARGS__) \
				      : SIZED(instruction, __VA_ARGS__))

static ulong size_of(const struct store *store)
{
	return 1 << store->form / KD_FORM_SIZE % 4;
}

/* Returns the flags after it. */
static ulong run(struct store *store)
{
	ulong size = size_of(store), flags = 0;

	switch (store->form % KD_FORM_SIZE) {
	case KD_STORE_MOV:
		SIZED("mov", u8, "b");
		return store->flags;
	case KD_STORE_XCHG:
		SIZED("xchg", u8, "b");
		return store->flags;
	case KD_STORE_ADD:
	case KD_STORE_INC:
	case KD_STORE_XADD:
		EITHER("xadd", u8, "b");
		break;
	case KD_STORE_SUB:
	case KD_STORE_DEC:
		EITHER("sub", u8, "b");
		break;
	case KD_STORE_AND:
		EITHER("and", u8, "b");
		break;
	case KD_STORE_OR:
		EITHER("or", u8, "b");
		break;
	case KD_STORE_XOR:
		EITHER("xor", u8, "b");
		break;
	case KD_STORE_CMPXCHG:
		EITHER("cmpxchg", u8, "b");
		break;
	case KD_STORE_BTS:
		store->value %= 8 * size;
		EITHER("bts", u16, "w");
		break;
	case KD_STORE_BTR:
		store->value %= 8 * size;
		EITHER("btr", u16, "w");
		break;
	}
	return flags;
}

static void carry_out(struct store *store, struct frame *frame)
{
	ulong changed = ARITHMETIC, operation = store->form % KD_FORM_SIZE;

	if (operation == KD_STORE_INC || operation == KD_STORE_DEC)
		changed &= ~CARRY;
	if (operation == KD_STORE_BTS || operation == KD_STORE_BTR)
		changed = CARRY;
	frame->flags = (store->flags & ~changed) | (run(store) & changed);
	frame->value = store->value;
	frame->ax = store->ax;
}

/* Once each, since another of the compartment's threads can write the frame. */
static struct store read_store(const struct frame *frame)
{
	return (struct store){ READ_ONCE(frame->address), READ_ONCE(frame->form),
			       READ_ONCE(frame->value), READ_ONCE(frame->ax),
			       READ_ONCE(frame->flags) };
}

/* With the core's rights. Returns whether the store has been done. */
bool kd_store_granted(struct frame *frame, const struct kd_activation *activation)
{
	const struct kd_stack *stack = activation->stack;
	const struct kd_sgt_routine *routine;
	struct store store;
	ulong flags, size;
	bool is_granted;

	if (!stack || !kd_is_on_stack(stack, (ulong)frame, sizeof(*frame)))
		return false;
	store = read_store(frame);
	size = size_of(&store);
	if (size == 1 && store.form % KD_FORM_SIZE >= KD_STORE_BTS)
		return false;
	flags = irq_save();
	routine = kd_routine_at(READ_ONCE(frame->return_address), stack->word);
	is_granted = kd_strict_grants(routine, stack->word, &(struct pt_regs){ .sp = (ulong)frame },
				      store.address, size);
	if (is_granted) {
		carry_out(&store, frame);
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
	u64 word;

	if (frame->form & KD_FORM_PER_CPU) {
		irq_save();
		frame->address += __per_cpu_offset[cpu_number()];
	}
	word = kd_this_cpu->word;
	if (!kd_is_strict(word) || !is_cores(frame->address) ||
	    !kd_store_gate(frame, KD_EXITS + kd_stack_of(word)->index)) {
		struct store store = read_store(frame);

		carry_out(&store, frame);
	}
}
