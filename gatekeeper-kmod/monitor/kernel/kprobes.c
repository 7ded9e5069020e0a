// SPDX-License-Identifier: GPL-2.0
/* Which code has kprobes on it, and what it was before. A kernel may be built without them. */
#include "kernel/kprobes.h"

#define KPROBE_BUCKETS 64

extern const union kprobe *kprobe_table[];
void *get_kprobe(const void *address);
const u8 *recover_probed_instruction(u8 *buffer, const u8 *address);

/* Has a kprobe, armed or not, copied any of these bytes? An optimised one takes 5. Any context. */
bool kd_is_probed(const u8 *site __unused, u32 size __unused)
{
	bool found = false;

#if HAS__get_kprobe
	__rcu_read_lock();
	for (const u8 *address = site - (BRANCH_SIZE - 1); address < site + size; address++)
		found |= get_kprobe(address) != NULL;
	__rcu_read_unlock();
#endif
	return found;
}

/*
 * The bytes of the instruction that starts at `code`, as they are without kprobes. They are either
 * in place or in `buffer`. Needs readable code.
 */
const u8 *kd_unprobed(const u8 *code, u8 buffer[MAX_INSN_SIZE] __unused)
{
#if HAS__recover_probed_instruction
	if (kd_is_probed(code, 1)) {
		__rcu_read_lock();
		code = recover_probed_instruction(buffer, code) ?: code;
		__rcu_read_unlock();
	}
#endif
	return code;
}

/* The first registered kprobe that matches, or NULL. Needs kd_lock_kprobes(). */
const union kprobe *kd_find_probe(bool (*matches)(const union kprobe *probe) __unused)
{
#if HAS__kprobe_table
	_Static_assert(OFFSET__kprobe__hlist == 0, "a node of the table is taken for its kprobe");

	kd_for_each(bucket, kprobe_table, kprobe_table + KPROBE_BUCKETS)
		for (const union kprobe *probe = *bucket; probe; probe = probe->next)
			if (matches(probe))
				return probe;
#endif
	return NULL;
}
