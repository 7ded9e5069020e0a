// SPDX-License-Identifier: GPL-2.0
/*
 * Copy stack arguments. A count of slots is an upper bound, so it can reach past the top of the
 * stack. No argument lies there.
 */
#include "kernel/arguments.h"

/* No tracer can hook this noinstr function, so calling it never leads back into a gate. */
bool get_stack_info_noinstr(ulong address, union task_struct *task, union stack_info *info);

/* A stack that the kernel does not know is a strict compartment's, which is aligned to its size. */
static const ulong *top_of_stack(ulong address)
{
	union stack_info info;

	return (const ulong *)(get_stack_info_noinstr(address, current_task(), &info)
				       ? info.end
				       : (address | (KD_THREAD_SIZE - 1)) + 1);
}

void kd_copy_slots(ulong *to, const ulong *from, ulong count)
{
	const ulong *return_address = from - 1, *end = from + count;

	/* Every stack ends at the end of a page. */
	if (((ulong)return_address ^ ((ulong)end - 1)) >= PAGE_SIZE) {
		const ulong *top = top_of_stack((ulong)return_address);

		end = end < top ? end : top;
	}
	while (from < end)
		*to++ = READ_ONCE(*from++);
}
