// SPDX-License-Identifier: GPL-2.0
/* Sort an indirect call by its target. Runs with a compartment's rights, in any context. */
#include "monitor.h"

/* For each bucket of the kernel's text, its first row; each row is a function's offset in it. */
extern const u32 kd_function_buckets[];
extern const u16 kd_functions[];

static u32 sort_core_call(ulong offset)
{
	const u32 *bucket = &kd_function_buckets[offset >> KD_BUCKET_SHIFT];

	kd_for_each(row, &kd_functions[bucket[0]], &kd_functions[bucket[1]])
		if ((*row & ~KD_FUNCTION_IS_HELPER) == offset % (1 << KD_BUCKET_SHIFT))
			return *row & KD_FUNCTION_IS_HELPER ? KD_VERDICT_HELPER : KD_VERDICT_BORROW;
	return KD_VERDICT_REFUSED;
}

u32 kd_sort_call(ulong target)
{
	const struct kd_sgt_module *module;

	if (in_kernel_text(target))
		return sort_core_call(target - (ulong)_stext);
	module = kd_module_at(target);
	if (module && kd_compartment_of(module)->rights == (u32)kd_this_cpu->word)
		return KD_VERDICT_HELPER;
	if (module)
		return kd_is_entry(module, target) ? KD_VERDICT_BORROW : KD_VERDICT_REFUSED;
	/* A module outside, or a BPF program, counts as the core. */
	if (in_module_area(target) && !kd_in_monitor(target))
		return KD_VERDICT_BORROW;
	return KD_VERDICT_REFUSED;
}
