// SPDX-License-Identifier: GPL-2.0
/*
 * Put keys on pages and take them off. The kernel's own change_page_attr does the work: it splits
 * large pages, covers the direct map and the image's mapping, and flushes every CPU.
 */
#include "tables/sgt.h"
#include "pks/cpu.h"
#include "pks/pages.h"
#include "pks/vkeys/vkeys.h"

/* What a sweep does to a page. */
enum rule {
	/* Read-only and executable pages get the code key, and no others keep it. */
	FOLLOW_CODE,
	ONLY_CODE,
	WRITABLE_PAGES,
	EVERY_PAGE,
};

/* From link/module.lds */
extern char kd_rodata_start[], kd_rodata_end[], kd_data_start[], kd_data_end[];

/* Held around each key change and each unmapping, so that no page goes away during a sweep. */
static union mutex lock __core_writes;
static bool keys_on;
ulong kd_key_failures;
u32 kd_top_shift;
/* What a CPU that is coming up loads into CR3. */
ulong kofferdam_boot_root;

void kd_pages_init(void)
{
	kd_top_shift = top_level_shift();
	__mutex_init(&lock, "kofferdam pages", NULL);
}

void kd_pages_lock(void)
{
	mutex_lock(&lock);
}

void kd_pages_unlock(void)
{
	mutex_unlock(&lock);
}

/* These four run in any context. */
u64 kd_entry_at(ulong address)
{
	ulong next;

	return kd_walk(address, &next);
}

u32 kd_key_at(ulong address)
{
	ulong next;

	return kd_key_of(kd_walk(address, &next));
}

/* The direct map's address for the same byte. `address` must be mapped. */
ulong kd_direct_address(ulong address)
{
	ulong next;
	u64 entry;

	if (in_direct_map(address))
		return address;
	if (within(address, _stext, _end))
		return page_offset_base + address - START_KERNEL_MAP + phys_base;
	entry = kd_walk(address, &next);
	if (kd_walk(address & -PMD_SIZE, &next) && next - (address & -PMD_SIZE) == PMD_SIZE)
		return (ulong)kd_pgtable_of(entry & -PMD_SIZE) + address % PMD_SIZE;
	return (ulong)kd_pgtable_of(entry) + address % PAGE_SIZE;
}

/* A bit for each key that the direct map has on this physical memory. */
u32 kd_keys_between(ulong first, ulong end)
{
	u32 keys = 0;

	if (end > max_pfn * PAGE_SIZE)
		end = max_pfn * PAGE_SIZE;
	for (ulong at = page_offset_base + first; first < end && at < page_offset_base + end;)
		keys |= 1 << kd_mapped_key(kd_key_of(kd_walk(at, &at)));
	return keys;
}

static u32 wanted_key(u64 entry, enum rule rule, u32 key)
{
	bool is_code = !(entry & (PTE_NX | PTE_WRITABLE));
	u32 owner = kd_owner_of(entry);

	switch (rule) {
	case FOLLOW_CODE:
		if (!is_code && owner == KD_KEY_CODE)
			return KD_KEY_HEAP;
		return is_code ? KD_KEY_CODE : owner;
	case ONLY_CODE:
		return is_code ? KD_KEY_CODE : owner;
	case WRITABLE_PAGES:
		/* Each apply goes over all modules again, and the gatekeeper is one. */
		return entry & PTE_WRITABLE && owner != KD_KEY_MONITOR ? key : owner;
	default:
		return key;
	}
}

static void set_key(ulong start, ulong end, u32 key)
{
	if (start < end && !kd_retag_range(start, end - start, key))
		kd_set(kd_key_failures, kd_key_failures + 1);
}

/* Change each run of mapped pages that lack the key that they should have. Needs the lock. */
static void sweep(ulong start, ulong end, enum rule rule, u32 key)
{
	ulong address = start & PAGE_MASK, run = address, next;
	u32 run_key = 0;

	for (end = PAGE_ALIGN(end); address < end; address = next < end ? next : end) {
		u64 entry = kd_walk(address, &next);
		u32 wanted = wanted_key(entry, rule, key);
		bool change = entry && wanted != kd_owner_of(entry);

		if (!change || wanted != run_key) {
			set_key(run, address, run_key);
			run = change ? address : next;
			run_key = wanted;
		}
	}
	set_key(run, end, run_key);
}

/* The kernel has changed the permissions of these pages. Needs the lock. */
void kd_pages_follow_code(ulong start, ulong end)
{
	if (keys_on)
		sweep(start, end, FOLLOW_CODE, 0);
}

/*
 * The kernel is about to unmap an area and free its pages. It would reset their permissions in
 * the direct map, but not their keys. An unmapped guard page ends the area. Needs the lock.
 */
void kd_pages_release(ulong start)
{
	ulong end = start, next;

	while (end < MODULES_END && kd_walk(end, &next))
		end = next;
	sweep(start, end, EVERY_PAGE, KD_KEY_HEAP);
}

void kd_pages_key_data(ulong start, ulong end, u32 key)
{
	kd_pages_lock();
	sweep(start, end, WRITABLE_PAGES, key);
	kd_pages_unlock();
}

static void key_cpu_pages(u32 key)
{
	kd_for_each_possible_cpu(cpu)
		sweep(kd_cpu_page(cpu), kd_cpu_page(cpu) + PAGE_SIZE, EVERY_PAGE, key);
}

/* NMIs and debug exceptions push their frames here, even with strict rights. */
static void key_exception_stacks(u32 key)
{
	kd_for_each_possible_cpu(cpu) {
		ulong start = (ulong)get_cpu_entry_area(cpu) + OFFSET__cpu_entry_area__estacks;

		if (KD_STRICT)
			sweep(start, start + SIZE__cpu_entry_area__estacks, EVERY_PAGE, key);
	}
}

/*
 * The CPU pushes exception frames on the idle stack with a guarded compartment's rights, so that
 * stack stays writable. A strict compartment has its own stacks, and must not be able to write it.
 */
static void key_core_data(ulong start, ulong end)
{
#define BOUNDS(start, end)                   \
	{                                    \
		(ulong)(start), (ulong)(end) \
	}
	const ulong stack[] = KD_IDLE_STACK(BOUNDS);

	if (start <= stack[0] && stack[1] <= end) {
		sweep(start, stack[0], EVERY_PAGE, KD_KEY_CORE);
		sweep(stack[0], stack[1], EVERY_PAGE, KD_STRICT ? KD_KEY_HEAP : KD_KEY_SHARED);
		start = stack[1];
	}
	sweep(start, end, EVERY_PAGE, KD_KEY_CORE);
}

/*
 * A page that lies wholly in a grant to all compartments protects nothing from them. So it is
 * shared, and RCU's read lock in the boot CPU's idle task does not fault. Strict ones lack the
 * grant.
 */
static void open_granted_pages(void)
{
	kd_for_each(grant, kd_sgt.grants, KD_STRICT ? kd_sgt.grants : kd_sgt.grants_end) {
		ulong start = (ulong)_stext + grant->offset,
		      end = (start + grant->size) & PAGE_MASK;

		if (PAGE_ALIGN(start) < end)
			sweep(PAGE_ALIGN(start), end, EVERY_PAGE, KD_KEY_SHARED);
	}
}

/*
 * With page-table isolation, each program's tables map the entry code too, by global large pages.
 * That code reads its VERW operand from those pages, where no fault can be handled, so they get no
 * key.
 */
static bool stays_readable(ulong address)
{
	return kd_has_pti && address >= ((ulong)__entry_text_start & -PMD_SIZE) &&
	       (address & -PMD_SIZE) < (ulong)__entry_text_end;
}

static void key_text(void)
{
	for (ulong at = (ulong)_stext; at < (ulong)_etext; at += PMD_SIZE) {
		ulong end = at + PMD_SIZE < (ulong)_etext ? at + PMD_SIZE : (ulong)_etext;

		if (!stays_readable(at))
			sweep(at, end, EVERY_PAGE, KD_KEY_CODE);
	}
}

int kd_pages_key_kernel(void)
{
	kd_pages_lock();
	kd_set(kd_key_failures, 0);
	kd_set(keys_on, true);
	key_cpu_pages(KD_KEY_CORE);
	key_exception_stacks(KD_KEY_SHARED);
#define KEY_DATA(start, end) key_core_data((ulong)(start), (ulong)(end));
	KD_CORE_DATA(KEY_DATA)
	open_granted_pages();
	key_text();
	sweep(page_offset_base, page_offset_base + LOW_MEMORY, ONLY_CODE, 0);
	sweep(PAGE_ALIGN(_end), MODULES_END, ONLY_CODE, 0);
	kd_pages_unlock();
	return kd_key_failures ? -ENOMEM : 0;
}

void kd_pages_key_monitor(void)
{
	kd_pages_lock();
	sweep((ulong)kd_rodata_start, (ulong)kd_rodata_end, EVERY_PAGE, KD_KEY_MONITOR);
	sweep((ulong)kd_data_start, (ulong)kd_data_end, EVERY_PAGE, KD_KEY_MONITOR);
	kd_pages_unlock();
}

int kd_pages_unkey(void)
{
	ulong failures;

	kd_pages_lock();
	failures = kd_key_failures;
	kd_set(keys_on, false);
	sweep((ulong)_stext, MODULES_END, EVERY_PAGE, KD_KEY_HEAP);
	sweep(page_offset_base, page_offset_base + LOW_MEMORY, EVERY_PAGE, KD_KEY_HEAP);
	key_cpu_pages(KD_KEY_HEAP);
	key_exception_stacks(KD_KEY_HEAP);
	failures = kd_key_failures - failures;
	kd_pages_unlock();
	return failures ? -ENOMEM : 0;
}

static ulong count_unkeyed_code(ulong address, ulong end)
{
	ulong pages = 0, next;

	for (; address < end; address = next) {
		u64 entry = kd_walk(address, &next);

		if (entry && !(entry & PTE_NX) && kd_owners_key_of(entry) != KD_KEY_CODE &&
		    !stays_readable(address))
			pages += (next - address) / PAGE_SIZE;
	}
	return pages;
}

/* Count the executable pages that lack the code key now, except for opened ones (KD_OPENED). */
ulong kd_pages_unkeyed_code(void)
{
	ulong pages;

	kd_pages_lock();
	pages = count_unkeyed_code((ulong)_stext, MODULES_END) +
		count_unkeyed_code(page_offset_base, page_offset_base + LOW_MEMORY);
	kd_pages_unlock();
	return pages;
}

/* The next run of executable pages from `start` on. Needs the lock. */
bool kd_pages_next_code(ulong *start, ulong *stop)
{
	ulong address = *start < page_offset_base ? page_offset_base : *start, next;

	for (*start = 0; address < MODULES_END; address = next) {
		u64 entry;

		if (address >= page_offset_base + LOW_MEMORY && address < (ulong)_stext)
			address = (ulong)_stext;
		entry = kd_walk(address, &next);
		if (entry && !(entry & PTE_NX)) {
			*start = *start ?: address;
			*stop = next;
		} else if (*start) {
			break;
		}
	}
	return *start;
}

/* Write to a read-only part of the image. Interrupts off, and all other CPUs stopped. */
void kd_pages_force(u8 *to, const u8 *bytes, u32 size)
{
	u32 previous = kd_open_tables();

	for (; size; size--, to++) {
		u32 level;
		u64 *entry = lookup_address((ulong)to, &level), was = *entry;

		WRITE_ONCE(*entry, (was | PTE_WRITABLE) & ~PTE_KEY_MASK);
		asm volatile("invlpg %0" : : "m"(*to) : "memory");
		WRITE_ONCE(*to, *bytes++);
		WRITE_ONCE(*entry, was);
		asm volatile("invlpg %0" : : "m"(*to) : "memory");
	}
	kofferdam_close(previous);
}
