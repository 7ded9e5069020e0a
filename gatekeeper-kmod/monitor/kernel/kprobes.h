/* SPDX-License-Identifier: GPL-2.0 */
/* The kernel's kprobes. */
#pragma once

#include "x86/insn.h"

union kprobe {
	BYTES(SIZE__kprobe);
	/* The next kprobe in the same bucket of kprobe_table. */
	const union kprobe *next;
	MEMBER(kprobe, addr, ulong);
	MEMBER(kprobe, nmissed, ulong);
	MEMBER(kprobe, pre_handler, int (*)(union kprobe *, struct pt_regs *));
	MEMBER(kprobe, post_handler, void (*)(union kprobe *, struct pt_regs *, ulong));
};

bool kd_is_probed(const u8 *site, u32 size);
const u8 *kd_unprobed(const u8 *code, u8 buffer[MAX_INSN_SIZE]);
const union kprobe *kd_find_probe(bool (*matches)(const union kprobe *probe));

/* Keep kprobes from being registered or unregistered. */
static inline void kd_lock_kprobes(void)
{
#if HAS__kprobe_mutex
	mutex_lock(&kprobe_mutex);
#endif
}

static inline void kd_unlock_kprobes(void)
{
#if HAS__kprobe_mutex
	mutex_unlock(&kprobe_mutex);
#endif
}
