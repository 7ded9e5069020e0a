/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The filter that software checks test. A page's owner is still recorded in the key bits of its
 * page-table entry, which a CPU without PKS ignores. The filter only says when to look there.
 *
 * It has a byte for each value of an address's bits 12 to 31. The byte has a bit of a compartment's
 * mask if any page with those bits, or a writable page before one, may be closed to that
 * compartment. A bit too many costs only time.
 */
#pragma once

#include "pks/paging.h"

#define KD_FILTER_SIZE (1UL << (32 - PAGE_SHIFT))

/* NULL until a copy is first used. It then stays until the gatekeeper is unloaded. */
extern u8 *kd_filter;
/* Changes of keys are being entered in the filter. */
extern bool kd_filter_on;

static inline u8 *kd_filter_byte(ulong address)
{
	return &kd_filter[(u32)address >> PAGE_SHIFT];
}

/* The key of the filter and of the copies' data. Under PKS, the core must be able to write both. */
static inline u32 kd_key_for_copies(void)
{
	return kd_is_armed() ? KD_KEY_CORE : KD_KEY_MONITOR;
}

/* These need kd_lock. */
int kd_filter_allocate(void);
void kd_filter_start(void);
int kd_filter_key(void);
void kd_filter_stop(void);
void kd_filter_exit(void);

/* The rest run in any context. */
u8 kd_filter_mask(u32 owner);
u8 kd_filter_bits(u64 entry);
void kd_filter_enter(ulong start, ulong size);
bool kd_filter_refresh(ulong address, bool (*is_guard_page)(ulong address));
u32 kd_filter_windows(void);

/* Call after pages have been given a key. Their aliases in the direct map and the image count. */
static inline void kd_filter_follow(ulong start, ulong size)
{
	if (READ_ONCE(kd_filter_on))
		kd_filter_enter(start, size);
}
