// SPDX-License-Identifier: GPL-2.0
/* Keep the filter up to date; see filter.h. */
#include "kernel/modules.h"
#include "pks/filter.h"
#include "pks/pages.h"
#include "pks/vkeys/vkeys.h"

/* Enough for a direct map of 8 TiB. Beyond that, no bit is ever cleared. */
#define MOST_WINDOWS 2304
#define ALL_BITS 0xff

void *__vmalloc_node_range(ulong size, ulong align, ulong start, ulong end, u32 gfp, u64 protection,
			   ulong flags, int node, const void *caller);

u8 *kd_filter;
bool kd_filter_on;

/* The upper halves of the addresses that have been entered. The first 0 ends the list. */
static u32 windows[MOST_WINDOWS + 1] __core_writes;

/* The copies address the filter with 32 bits, so it lies among the modules. */
int kd_filter_allocate(void)
{
	u64 writable = kd_entry_at((ulong)&kd_filter) & ~PTE_FRAME & ~KD_OUR_BITS & ~PTE_LARGE;

	if (!kd_filter)
		kd_filter = __vmalloc_node_range(
			KD_FILTER_SIZE, PAGE_SIZE, kd_text_of(&__this_module).start, MODULES_END,
			GFP_KERNEL | GFP__ZERO, writable, 0, NO_NODE, kd_filter_allocate);
	return kd_filter ? 0 : -ENOMEM;
}

/* Call before any page has a key. */
void kd_filter_start(void)
{
	store_release(kd_filter_on, true);
}

int kd_filter_key(void)
{
	return !kd_filter_on || kd_retag((ulong)kd_filter, KD_FILTER_SIZE, kd_key_for_copies())
		       ? 0
		       : -ENOMEM;
}

/* Call once no page has a key. A task that is still in a copy then passes every test. */
void kd_filter_stop(void)
{
	WRITE_ONCE(kd_filter_on, false);
	kick_all_cpus_sync();
	memset(kd_filter, 0, KD_FILTER_SIZE);
	memset(windows, 0, sizeof(windows));
}

void kd_filter_exit(void)
{
	vfree(kd_filter);
}

/* The bits that the compartment with this key tests. */
u8 kd_filter_mask(u32 owner)
{
#define MASK(bits) bits,
	static const u8 masks[] = { KD_FILTER_MASKS(MASK) };
	u32 number = owner - KD_KEY_FIRST_COMPARTMENT;

	return number < ARRAY_SIZE(masks) ? masks[number] : ALL_BITS;
}

/* The bits that the page with this entry needs in the filter. */
u8 kd_filter_bits(u64 entry)
{
	u32 key = kd_key_of(entry), mask;

	if (key == KD_KEY_HEAP || key == KD_KEY_SHARED)
		return 0;
	mask = kd_filter_mask(kd_owner_of(entry));
	return mask == ALL_BITS ? ALL_BITS : ~mask;
}

static void add_window(u32 window)
{
	kd_for_each(each, windows, windows + ARRAY_SIZE(windows)) {
		u32 found = READ_ONCE(*each);

		if (!found)
			__atomic_compare_exchange_n(each, &found, window, false, __ATOMIC_SEQ_CST,
						    __ATOMIC_SEQ_CST);
		if (!found || found == window)
			return;
	}
}

static void enter_page(ulong address)
{
	u64 entry = kd_entry_at(address);
	ulong last = address + (entry & PTE_WRITABLE ? PAGE_SIZE : 0);
	u8 bits = kd_filter_bits(entry);

	for (ulong at = address; bits && at <= last; at += PAGE_SIZE) {
		add_window(at >> 32);
		__atomic_fetch_or(kd_filter_byte(at), bits, __ATOMIC_SEQ_CST);
	}
}

void kd_filter_enter(ulong start, ulong size)
{
	for (ulong at = start & PAGE_MASK; at < start + size; at += PAGE_SIZE) {
		ulong direct;

		if (!kd_key_at(at))
			continue;
		enter_page(at);
		direct = kd_direct_address(at);
		if (direct != at && in_direct_map(direct))
			enter_page(direct);
		if (within(image_address(direct), _stext, (void *)((ulong)_end | (PMD_SIZE - 1))))
			enter_page(image_address(direct));
	}
}

u32 kd_filter_windows(void)
{
	u32 count = 0;

	while (count < ARRAY_SIZE(windows) && READ_ONCE(windows[count]))
		count++;
	return count;
}

/*
 * The bits that an address's filter byte needs, for each page that shares it and the page before.
 * The page before is left out if it is a guard page or read-only, where a write harms nothing. It
 * is also left out in the direct map, where it would cause constant false alarms.
 */
static u8 bits_needed(ulong address, bool (*is_guard_page)(ulong address))
{
	u8 bits = 0;

	kd_for_each(window, windows, windows + kd_filter_windows()) {
		ulong page = (ulong)READ_ONCE(*window) << 32 | (u32)(address & PAGE_MASK);
		u64 entry = kd_entry_at(page - PAGE_SIZE);
		u8 before = entry & PTE_WRITABLE ? kd_filter_bits(entry) : 0;

		bits |= kd_filter_bits(kd_entry_at(page));
		if (before & ~bits && !in_direct_map(page) && !is_guard_page(page - PAGE_SIZE))
			bits |= before;
	}
	return bits;
}

/*
 * Clear the bits of an address's byte that no page needs any longer. Returns whether there were
 * any. Needs interrupts off.
 */
bool kd_filter_refresh(ulong address, bool (*is_guard_page)(ulong address))
{
	u8 *byte = kd_filter_byte(address), unneeded;

	if (READ_ONCE(windows[MOST_WINDOWS]))
		return false;
	unneeded = READ_ONCE(*byte) & ~bits_needed(address, is_guard_page);
	if (!unneeded)
		return false;
	__atomic_fetch_and(byte, ~unneeded, __ATOMIC_SEQ_CST);
	/* A page may have got its key since the first look, and found its bits still set. */
	__atomic_fetch_or(byte, bits_needed(address, is_guard_page), __ATOMIC_SEQ_CST);
	return true;
}
