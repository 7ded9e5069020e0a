// SPDX-License-Identifier: GPL-2.0
/*
 * The memory of private stacks. Each has a fixed slot in one area of vmalloc's space, between
 * unmapped pages. The area's page tables are made beforehand, so a stack can be mapped in any
 * context but an NMI.
 */
#include "kernel/sleepers.h"
#include "pks/pages.h"
#include "heap/pools.h"
#include "heap/strict/private.h"

#define SIZE KD_THREAD_SIZE
#define PAGES (SIZE / PAGE_SIZE)
#define STRIDE (2 * SIZE)

union vm_struct {
	MEMBER(vm_struct, addr, ulong);
};

extern char init_mm[];

union vm_struct *get_vm_area(ulong size, ulong flags);
void free_vm_area(union vm_struct *area);
int apply_to_page_range(void *mm, ulong start, ulong size, int (*each)(void), void *data);
union page *alloc_pages(u32 gfp, u32 order);

static union vm_struct *area;
static ulong start;
/* The PTE bits of ordinary kernel data, with no frame and no key. */
static u64 protection;

static int leave_unmapped(void)
{
	return 0;
}

/* Needs kd_lock. The area stays until the gatekeeper is unloaded. */
bool kd_stack_area_reserve(void)
{
	union vm_struct *fresh = area ? NULL : get_vm_area((KD_STACKS + 1) * STRIDE, 0);
	ulong first = fresh ? (fresh->addr + SIZE - 1) & -SIZE : 0;

	if (!fresh)
		return area;
	if (apply_to_page_range(init_mm, first, KD_STACKS * STRIDE, leave_unmapped, NULL)) {
		free_vm_area(fresh);
		return false;
	}
	kd_set(protection, kd_entry_at((ulong)kd_sleepers) & ~(PTE_FRAME | KD_OUR_BITS));
	kd_set(start, first);
	kd_set(area, fresh);
	return true;
}

/* Call once no stack is mapped. */
void kd_stack_area_free(void)
{
	if (area)
		free_vm_area(area);
}

ulong kd_stack_bottom(u32 number)
{
	return start + number * STRIDE;
}

/* The number of the stack whose slot contains the address; or 0, which no stack has. */
u32 kd_stack_number(ulong address)
{
	ulong offset = address - READ_ONCE(start);

	return offset < KD_STACKS * STRIDE && offset % STRIDE < SIZE ? offset / STRIDE : 0;
}

static u64 swap_entry(ulong address, u64 entry)
{
	u32 level, previous = kd_open_tables();

	entry = __atomic_exchange_n(lookup_address(address, &level), entry, __ATOMIC_RELAXED);
	kofferdam_close(previous);
	return entry;
}

/* Allocate and map a stack's pages. Call between kd_heap_enter() and kd_heap_leave(). */
bool kd_stack_map(u32 number, u32 key, u32 gfp)
{
	union page *pages[PAGES];
	u64 bits = protection | (u64)key << PTE_KEY_SHIFT;
	u32 count = 0;

	while (count < PAGES && (pages[count] = alloc_pages(gfp | GFP__ZERO | GFP__NOWARN, 0)))
		count++;
	if (count < PAGES) {
		while (count)
			__free_pages(pages[--count], 0);
		return false;
	}
	for (u32 i = 0; i < PAGES; i++)
		swap_entry(kd_stack_bottom(number) + i * PAGE_SIZE,
			   bits | (page_address(pages[i]) - page_offset_base));
	kd_unkeyed_add(kd_stack_bottom(number), SIZE, key);
	return true;
}

/* Put a stack's pages on a list for kd_stack_pages_free(). After that the slot may be reused. */
void kd_stack_unmap(u32 number, union page **pages)
{
	for (u32 i = 0; i < PAGES; i++) {
		u64 entry = swap_entry(kd_stack_bottom(number) + i * PAGE_SIZE, 0);

		kd_push_pages(pages, page_at((ulong)kd_pgtable_of(entry)), 1);
	}
}

/* Free a list of pages, and return how many. Needs a context that may sleep, such as reclaim. */
ulong kd_stack_pages_free(union page *pages)
{
	for (const union page *page = pages; page; page = kd_next_page(page)) {
		ulong flags = irq_save();

		kd_unkeyed_forget(page, 0);
		irq_restore(flags);
	}
	return kd_release_keyed(pages);
}
