// SPDX-License-Identifier: GPL-2.0
/*
 * Rewrite, at run time, the sensitive sequences that the offline plan cannot know: those made by
 * KASLR, relocation, alternatives, static calls and the BPF JIT, and those in modules outside any
 * compartment. A branch gets a veneer; any other instruction of 5 bytes or more moves to a slot.
 */
#include "kernel/kprobes.h"
#include "kernel/modules.h"
#include "pks/cpu.h"
#include "pks/pages.h"
#include "state/copies.h"
#include "rewrite/port_input.h"
#include "rewrite/rewrite.h"

#define OP_SYSTEM 0x00
#define OP_NOP 0x1f
/* A BPF program's first instructions are patched when something attaches to it. */
#define BPF_PROLOGUE_SIZE 9
/* Any user can load a BPF filter, so generated code must not be able to take every slot. */
#define SLOTS_FOR_GENERATED (KD_SLOTS / 2)
#define SEQUENCES_PER_PROGRAM 64
#define COLLECTION_NANOSECONDS 10000000000UL
/* How many slots are tried before giving up on re-encoding an instruction without a sequence. */
#define ATTEMPTS 8

/* What is known about the code around a sequence. */
struct context {
	enum kd_area area;
	/* An instruction at or before the sequence, or NULL. */
	const u8 *start;
	/* Generated code below this is not to be touched. */
	const u8 *floor;
	/* The code has an exception table that cannot be searched yet. */
	bool may_fault;
	/* Only say whether the sequence could be rewritten. */
	bool dry_run;
};

u64 ktime_get_mono_fast_ns(void);
const void *search_exception_tables(ulong address);
int ftrace_text_reserved(const void *first, const void *last);

static bool is_bpf(const u8 *address)
{
	bool found;

	__rcu_read_lock();
	found = is_bpf_text_address((ulong)address);
	__rcu_read_unlock();
	return found;
}

/* A redirect can end inside an instruction, so decoding must not run through one. */
static const u8 *start_in_redirected(const struct kd_loaded *loaded, const u8 *sequence, u32 size)
{
	const u8 *start = kd_orc_boundary(sequence);
	const u8 *redirect = (u8 *)kd_redirect_within(loaded, (ulong)start, (ulong)sequence + size);

	if (!start || !redirect)
		return start;
	return *redirect == OP_JMP &&
			       within((ulong)sequence, redirect, redirect + BRANCH_SIZE - size + 1)
		       ? redirect
		       : NULL;
}

/* Needs module_mutex, unless the module stays loaded for another reason. */
static struct context context_of(const u8 *sequence, u32 sequence_size)
{
	const struct kd_sgt_module *row = kd_module_at((ulong)sequence);
	struct context context = { .area = kd_area_of(sequence) };
	ulong size, offset;

	if (row && kd_copy_in_use(row) && !kd_in_monitor((ulong)sequence)) {
		context.start = start_in_redirected(kd_loaded(row), sequence, sequence_size);
	} else if (context.area == KD_OUTSIDE || context.area == KD_IN_ATTACHED) {
		/* A livepatch may have relocations that are yet to be applied. */
		if (!is_livepatch(kd_module_of((ulong)sequence)))
			context.start = kd_orc_boundary(sequence);
	} else if (context.area != KD_TRAMPOLINE &&
		   (context.area != KD_GENERATED || is_bpf(sequence)) &&
		   kallsyms_lookup_size_offset((ulong)sequence, &size, &offset) &&
		   !kd_patches_within(sequence - offset, sequence - offset + size,
				      KD_WHEN_UNTIL_HANDOVER, 0)) {
		context.start = sequence - offset;
		context.floor = context.start + BPF_PROLOGUE_SIZE;
	}
	return context;
}

/* Does the kernel expect these very bytes at this very address? */
static bool is_kernel_site(const u8 *code, const struct kd_layout *layout,
			   const struct context *context)
{
	const u8 *opcode = code + layout->opcode, *last = code + layout->size - 1;

	/* A long nop is a patch site; and text/verw.c finds its instructions by their bytes. */
	if (*opcode == OP_ESCAPE && (opcode[1] == OP_NOP || opcode[1] == OP_SYSTEM))
		return true;
	if (search_exception_tables((ulong)code) || kd_is_probed(code, layout->size) ||
	    kd_patches_within(code, last + 1, 0, 0))
		return true;
	/* A software check reads the store that follows its call. */
	if (kd_is_in_held_copy((ulong)code) && code[-BRANCH_SIZE] == OP_CALL &&
	    !kd_distance_field(code, layout))
		return true;
	if (context->area != KD_GENERATED)
		return ftrace_text_reserved(code, last) || jump_label_text_reserved(code, last);
	return *opcode == OP_JMP || code < context->floor ||
	       (context->may_fault && layout->modrm && code[layout->modrm] < 0xc0);
}

/* Does the slot push where there may be no stack? ORC has no frame there, as on kernel entry. */
static bool lacks_stack(const u8 *site, const struct kd_slot *content)
{
	kd_for_each(frame, content->frames, content->frames + KD_SLOT_FRAMES)
		if (frame->extra)
			return in_kernel_text((ulong)site) && !kd_orc_boundary(site);
	return false;
}

static bool move(struct kd_patch *patch, const struct kd_layout *layout, bool dry_run)
{
	struct kd_slot content;
	u32 failures = 0;

	memset(patch->new, OP_INT3, patch->size);
	*patch->new = OP_JMP;
	for (u8 *slot = NULL; (slot = kd_slot_next(slot)) && failures < ATTEMPTS;) {
		if (!kd_patch_aim(patch, 1, slot))
			continue;
		if (kd_recode(&content, patch->old, layout, (ulong)patch->site, (ulong)slot) &&
		    !lacks_stack(patch->site, &content)) {
			patch->slot = slot;
			if (!dry_run)
				kd_slot_take(slot, &content, patch->site, patch->size, false);
			return true;
		}
		/* The jump back may hold the sequence, so try a distant slot next. */
		slot += KD_SLOTS / ATTEMPTS * KD_SLOT_SIZE;
		failures++;
	}
	return false;
}

static enum kd_reason rewrite_instruction(const u8 *code, const struct kd_layout *layout,
					  const struct context *context)
{
	u32 field = kd_distance_field(code, layout);
	struct kd_patch patch;
	bool rewritten;

	if (layout->size < BRANCH_SIZE)
		return KD_NO_TACTIC;
	if (is_kernel_site(code, layout, context))
		return KD_KERNELS_SITE;
	if (kd_slots_used >= (context->area == KD_GENERATED ? SLOTS_FOR_GENERATED : KD_SLOTS))
		return KD_NO_SLOT;
	kd_patch_init(&patch, (u8 *)code, layout->size, KD_PATCH_REWRITE);
	if (field)
		rewritten = context->dry_run ||
			    kd_patch_veneer(&patch, field,
					    code + layout->size + *(s32 *)(code + field));
	else
		rewritten = move(&patch, layout, context->dry_run);
	if (rewritten && !context->dry_run && !kd_patch_add(&patch))
		return KD_NO_SLOT;
	return rewritten ? KD_NO_REASON : KD_NO_TACTIC;
}

/* After a kprobe's first byte, there is no telling where instructions start. */
static bool is_probe(const u8 *code)
{
	return (*code == OP_INT3 || *code == OP_JMP) && kd_is_probed(code + BRANCH_SIZE - 1, 0) &&
	       !ftrace_text_reserved(code - (BRANCH_SIZE - 1), code);
}

/* Queue a patch for one of the instructions that hold the sequence, or say why none is possible. */
static enum kd_reason rewrite_sequence(const u8 *sequence, u32 size, struct context *context)
{
	enum kd_reason reason = KD_NO_TACTIC;
	struct kd_layout layout;

	if (kd_has_pti && in_entry_text((ulong)sequence))
		return KD_USER_TABLES;
	if (!context->start)
		return KD_UNKNOWN_CODE;
	for (const u8 *code = context->start; code < sequence + size; code += layout.size) {
		if (is_probe(code))
			return KD_KERNELS_SITE;
		if (!kd_decode_layout(code, &layout))
			return KD_UNKNOWN_CODE;
		if (code + layout.size <= sequence) {
			/* The next sequence in the same code need not start again from the top. */
			context->start = code;
			continue;
		}
		if (sequence <= code + layout.opcode && code <= sequence &&
		    sequence + size <= code + layout.size)
			return KD_INTENDED;
		if (reason != KD_NO_TACTIC && layout.size < BRANCH_SIZE)
			continue;
		reason = rewrite_instruction(code, &layout, context);
		if (!reason)
			break;
	}
	return reason;
}

enum kd_reason kd_rewrite_obstacle(const u8 *sequence, u32 size)
{
	struct context context = context_of(sequence, size);

	context.dry_run = true;
	return rewrite_sequence(sequence, size, &context);
}

/*
 * `program` is set for a BPF program that kallsyms cannot describe yet. Any user can load one, so
 * the work for it is bounded, and its waits for free slots are rate-limited.
 */
static void rewrite_range(const u8 *code, const u8 *end, struct context *program)
{
	static ulong next_collection;
	u32 size, budget = program ? SEQUENCES_PER_PROGRAM : ~0u;

	if (kd_slots_used >= (program ? SLOTS_FOR_GENERATED : KD_SLOTS) - SEQUENCES_PER_PROGRAM &&
	    (!program || ktime_get_mono_fast_ns() >= next_collection)) {
		kd_patches_collect();
		next_collection = ktime_get_mono_fast_ns() + COLLECTION_NANOSECONDS;
	}
	for (; budget && (code = kd_find_sequence(code, end, &size)); code++, budget--) {
		struct context context;

		if (kd_is_guarded(code, size, end) || kd_patches_within(code, code + size, 0, 0))
			continue;
		if (!program)
			context = context_of(code, size);
		rewrite_sequence(code, size, program ?: &context);
	}
}

/* Take text_mutex and the monitor's rights. False if keys are off or the rights cannot be had. */
static inline bool begin(u32 *previous)
{
	mutex_lock(&text_mutex);
	*previous = kd_open(KD_RIGHTS_MONITOR);
	return KD_PKS && kd_is_armed() && (u32)kd_this_cpu->cur_domain == KD_RIGHTS_MONITOR;
}

static void end(u32 previous)
{
	kofferdam_close(previous);
	mutex_unlock(&text_mutex);
}

/* Call a function with the locks and rights to patch code. Needs kd_lock, or the patch thread. */
void kd_rewrite_with(void (*function)(void))
{
	u32 previous;

	kd_lock_kprobes();
	cpus_read_lock();
	mutex_lock(&module_mutex);
	if (begin(&previous))
		function();
	end(previous);
	mutex_unlock(&module_mutex);
	cpus_read_unlock();
	kd_unlock_kprobes();
}

/* All CPUs stopped. Each patch is of one instruction, so no task can be in the middle of it. */
static int write_pending(void *unused __unused)
{
	kd_patches_write();
	return 0;
}

static void rewrite_everywhere(void)
{
	ulong start = (ulong)_stext, stop;

	kd_pages_lock();
	for (; kd_pages_next_code(&start, &stop); start = stop) {
		kd_trap_port_input((u8 *)start, (u8 *)stop);
		rewrite_range((u8 *)start, (u8 *)stop, NULL);
	}
	if (kd_patches_pending())
		kd_patch_stopped(write_pending, NULL);
	kd_patches_drop_pending();
	kd_pages_unlock();
}

void kd_rewrite_all(void)
{
	if (KD_PKS && kd_is_armed())
		kd_rewrite_with(rewrite_everywhere);
}

/* Rewrite a module or a BPF program that the caller owns, and that has not run yet. */
void kd_rewrite_new_code(const u8 *start, ulong size, bool may_fault)
{
	struct context program = { KD_GENERATED, start, start + BPF_PROLOGUE_SIZE, may_fault,
				   false };
	u32 previous;

	if (begin(&previous)) {
		bool is_program = kd_area_of(start) == KD_GENERATED;

		if (!is_program)
			kd_trap_port_input(start, start + size);
		rewrite_range(start, start + size, is_program ? &program : NULL);
		kd_patches_write();
	}
	end(previous);
}

/* Forget the patches of code that is about to be freed. */
void kd_rewrite_forget(ulong start, ulong size)
{
	u32 previous;

	if (begin(&previous))
		kd_patches_forget((u8 *)start, (u8 *)start + size);
	end(previous);
}

/* Rewrite a static call that the kernel has just patched. It holds the CPU hotplug lock. */
void kd_rewrite_static_call(const u8 *site)
{
	u32 previous;

	/* Both a site and a trampoline are followed by more code, at least a trap. */
	if (begin(&previous)) {
		rewrite_range(site, site + BRANCH_SIZE + 2, NULL);
		kd_patches_write_branch(site);
		kd_patches_drop_pending();
	}
	end(previous);
}
