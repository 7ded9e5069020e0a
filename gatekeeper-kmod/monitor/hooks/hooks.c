// SPDX-License-Identifier: GPL-2.0
/*
 * Hooks that replace the kernel's calls of a few functions. Safety depends on them, so they are not
 * in the runtime kpatch, which can be unloaded or replaced at any time.
 */
#include "kernel/sleepers.h"
#include "pks/cpu.h"
#include "pks/pages.h"
#include "pks/strict/level.h"
#include "text/adapt.h"
#include "text/patches.h"
#include "strict/strict.h"

#define CPA_ARRAYS 6

/* Interrupts off. The next task must not inherit these rights; it starts with the core's. */
void *kd_switch_task(void *previous, void *next)
{
	u64 cur_domain = kd_this_cpu->cur_domain;
	u32 rights = cur_domain;
	void *last;

	kd_write_pkrs(KD_RIGHTS_CORE);
	kd_this_cpu->cur_domain = KD_RIGHTS_CORE;
	kd_count(writes);
	if (kd_is_compartment(rights))
		kd_count(switches);
	last = __switch_to_asm(previous, next);
	/* Only a livepatch schedules with strict rights. */
	if (kd_is_strict(rights) && !kd_strict_is_on())
		return last;
	if (kd_is_strict(rights))
		kd_this_cpu->cur_domain = (cur_domain ^ rights) | KD_RIGHTS_CORE;
	kofferdam_close(rights);
	return last;
}

/* Runs on a CPU that is coming up, with interrupts off, before it can run any module's code. */
void kd_hook_cr4_init(void)
{
	cr4_init();
	kd_cpu_enable();
	/* The CPU cannot take faults yet, and may write the neighbour of a sealed variable. */
	kd_this_cpu->cur_domain = KD_RIGHTS_WRITER;
	kd_write_pkrs(KD_RIGHTS_WRITER);
}

/* Runs when a CPU that has come up is about to go idle for the first time. */
void kd_cpu_started(void)
{
	ulong flags = irq_save();

	kd_write_pkrs(KD_RIGHTS_CORE);
	kd_this_cpu->cur_domain = KD_RIGHTS_CORE;
	irq_restore(flags);
}

#if HAS__syscore_resume
void syscore_resume(void);

/* Runs on the boot CPU after a suspend, interrupts off. The kernel restores CR4, but not PKRS. */
void kd_hook_syscore_resume(void)
{
	kd_cpu_enable();
	kd_patches_for_handover(true);
	syscore_resume();
}
#endif

int kd_hook_change_page_attr_set_clr(ulong *address, int pages, u64 set, u64 clear, int force_split,
				     int flags, void *page_array)
{
	bool may_be_code = !(flags & CPA_ARRAYS) && in_module_area(*address);
	ulong start = may_be_code ? *address : 0;
	int error;

	kd_sleeper_enter();
	if (may_be_code)
		kd_pages_lock();
	error = change_page_attr_set_clr(address, pages, set, clear, force_split, flags,
					 page_array);
	if (may_be_code) {
		kd_pages_follow_code(start, start + pages * PAGE_SIZE);
		kd_pages_unlock();
	}
	kd_sleeper_leave();
	return error;
}

void *kd_hook_remove_vm_area(const void *address)
{
	bool may_have_keys = in_module_area((ulong)address);
	void *area;

	kd_sleeper_enter();
	if (may_have_keys) {
		kd_pages_lock();
		kd_pages_release((ulong)address);
		kd_strict_forget((ulong)address);
	}
	area = remove_vm_area(address);
	if (may_have_keys)
		kd_pages_unlock();
	kd_sleeper_leave();
	return area;
}

/* ftrace cannot trace itself, so its readers of code cannot be livepatched. Under ftrace_lock. */
void kd_hook_ftrace_replace_code(int flags)
{
	u32 previous;

	kd_sleeper_enter();
	kd_tracers_notice_ftrace();
	previous = kofferdam_open_code();
	ftrace_replace_code(flags);
	kofferdam_close(previous);
	kd_sleeper_leave();
}

void kd_hook_arch_ftrace_update_trampoline(union ftrace_ops *ops)
{
	u32 previous;

	kd_sleeper_enter();
	previous = kofferdam_open_code();
	arch_ftrace_update_trampoline(ops);
	if (KD_PKS && kd_is_armed())
		kd_trampoline_adapt(ops, true);
	kofferdam_close(previous);
	kd_sleeper_leave();
}
