// SPDX-License-Identifier: GPL-2.0
/*
 * The real-mode trampoline starts CPUs, and is full of privileged instructions that can have no
 * guard. It runs at its physical address, under a root table of its own. That table shares its
 * lower levels with the direct map, so the code is executable there too. Give it separate lower
 * levels, and make the direct map's alias non-executable.
 */
#include "pks/pages.h"
#include "text/adapt.h"

/* Present, writable, accessed and dirty. */
#define TABLE_FLAGS 0x63

union real_mode_header {
	MEMBER(real_mode_header, trampoline_pgd, u32);
};

extern const union real_mode_header *real_mode_header;
u64 slow_virt_to_phys(void *address);

/* The trampoline's own page tables, from the last level up. */
static u64 tables[4][LEVEL_ENTRIES] __attribute__((aligned(PAGE_SIZE)));
static u64 shared_entry;
static ulong code_start, code_stop;

u64 *kd_realmode_root(void)
{
	return (u64 *)(page_offset_base + real_mode_header->trampoline_pgd);
}

static int set_no_execute(u64 set, u64 clear)
{
	ulong start = code_start;

	return change_page_attr_set_clr(&start, (code_stop - start) / PAGE_SIZE, set, clear, 0, 0,
					NULL);
}

static bool copy_low_memory(void)
{
	for (ulong page = 0; page < LOW_MEMORY / PAGE_SIZE; page++) {
		u32 level;
		const u64 *entry = lookup_address(page_offset_base + page * PAGE_SIZE, &level);

		if (!entry || level != ENUM__pg_level__PG_LEVEL_4K)
			return false;
		tables[0][page] = *entry;
	}
	return true;
}

static void hide(void)
{
	ulong cr4, start = page_offset_base;
	u32 top;

	if (!kd_pages_next_code(&start, &code_stop) || code_stop > page_offset_base + LOW_MEMORY ||
	    !copy_low_memory())
		return;
	asm volatile("mov %%cr4, %0" : "=r"(cr4));
	top = cr4 & CR4_LA57 ? 3 : 2;
	for (u32 level = 1; level <= top; level++)
		tables[level][0] = slow_virt_to_phys(tables[level - 1]) | TABLE_FLAGS;
	code_start = start;
	shared_entry = *kd_realmode_root();
	WRITE_ONCE(*kd_realmode_root(), slow_virt_to_phys(tables[top]) | TABLE_FLAGS);
	set_no_execute(PTE_NX, 0);
}

/* No page has a key when this runs. If hiding fails, the scan lists the trampoline's sequences. */
void kd_realmode_hide(bool on)
{
	cpus_read_lock();
	kd_pages_lock();
	if (on) {
		hide();
	} else if (code_start) {
		/* The pages are small already, so this needs no memory and cannot fail. */
		set_no_execute(0, PTE_NX);
		WRITE_ONCE(*kd_realmode_root(), shared_entry);
		code_start = 0;
	}
	kd_pages_unlock();
	cpus_read_unlock();
}
