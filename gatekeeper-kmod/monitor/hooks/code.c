// SPDX-License-Identifier: GPL-2.0
/* Hooks for the parts of the kernel that make, inspect or hand over the code that we patch. */
#include "kernel/sleepers.h"
#include "pks/rights.h"
#include "state/loaded.h"
#include "events/ring.h"
#include "rewrite/rewrite.h"
#include "copies/copies.h"
#include "strict/strict.h"

void arch_static_call_transform(void *site, void *trampoline, void *function, bool tail);
void machine_kexec(void *image);
int swsusp_arch_suspend(void);
int swsusp_arch_resume(void);

void kd_hook_arch_static_call_transform(void *site, void *trampoline, void *function, bool tail)
{
	kd_sleeper_enter();
	arch_static_call_transform(site, trampoline, function, tail);
	if (trampoline)
		kd_rewrite_static_call(trampoline);
	if (site)
		kd_rewrite_static_call(site);
	kd_sleeper_leave();
}

#if HAS__bpf_int_jit_compile
union bpf_prog {
	MEMBER(bpf_prog, jited_len, u32);
	MEMBER(bpf_prog, bpf_func, const u8 *);
	MEMBER(bpf_prog, aux, const char *);
};

/* The program is the first argument, or in some kernels follows the verifier's state. */
union bpf_prog *bpf_int_jit_compile(void *first, void *second);

union bpf_prog *kd_hook_bpf_int_jit_compile(void *first, void *second)
{
	union bpf_prog *program;

	kd_sleeper_enter();
	program = bpf_int_jit_compile(first, second);
	if (program->jited_len && in_module_area((ulong)program->bpf_func))
		kd_rewrite_new_code(program->bpf_func, program->jited_len,
				    *(u32 *)(program->aux + OFFSET__bpf_prog_aux__num_exentries));
	kd_sleeper_leave();
	return program;
}
#endif

/*
 * kprobes calls this for a range when it would replace several instructions by a jump. It makes
 * sure that the function has no branch into them, but cannot see the branches that we have moved.
 */
int kd_hook_jump_label_text_reserved(const u8 *first, const u8 *last)
{
	ulong size, offset;
	u32 previous;
	bool moved;

	/* kprobes also calls this for each new probe, with a range of one byte. */
	if (first == last)
		kd_tracers_notice_probe();
	if (jump_label_text_reserved(first, last))
		return true;
	if (first == last && kd_has_copies && kd_hides_probe((ulong)first)) {
		kd_notice("refused a kprobe at %pS, where a checked copy runs instead", first);
		return true;
	}
	if (first == last || !kallsyms_lookup_size_offset((ulong)first, &size, &offset))
		return false;
	previous = kofferdam_open_code();
	moved = kd_has_moved_code((ulong)first) ||
		kd_patches_within(first - offset, first - offset + size, 0, KD_PATCH_CALL);
	kofferdam_close(previous);
	return moved;
}

/* A livepatch must know that a task in a stub or a copy is still in the original function. */
int kd_hook_stack_trace_save_tsk_reliable(union task_struct *task, ulong *entries, u32 size)
{
	int count = stack_trace_save_tsk_reliable(task, entries, size);

	for (int i = 0; i < count; i++) {
		entries[i] = kd_origin(kd_original_function(entries[i]));
		if (kd_is_moved_code(entries[i]))
			return -EINVAL;
	}
	return count;
}

/*
 * kexec and hibernation run code that is patched with traps at any other time, so the next three
 * hooks undo those patches. They run on the last CPU, with interrupts off.
 */
#if HAS__machine_kexec
void kd_hook_machine_kexec(void *image)
{
	u32 previous = kofferdam_open_code();

	kd_patches_for_handover(false);
	machine_kexec(image);
	kd_patches_for_handover(true);
	kofferdam_close(previous);
}
#endif

#if HAS__swsusp_arch_suspend
/* A resumed image returns here with another kernel's %gs, so the syscore_resume hook repatches. */
int kd_hook_swsusp_arch_suspend(void)
{
	kd_patches_for_handover(false);
	return swsusp_arch_suspend();
}

int kd_hook_swsusp_arch_resume(void)
{
	int error;

	kd_patches_for_handover(false);
	error = swsusp_arch_resume();
	kd_patches_for_handover(true);
	return error;
}
#endif
