/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Page tables. The direct-map entry of each table has a key, and a mark (enum kd_mark) in bits that
 * the CPU ignores. The marks lie in page tables themselves, so they are as safe as what they
 * describe.
 */
#pragma once

#include "memory.h"
#include "pks/rights.h"

#define PMD_SIZE (1UL << 21)
#define LEVEL_SIZE(level) (PAGE_SIZE << ((level) - 1) * LEVEL_BITS)
#define KD_TABLES_OWNER "page tables"
#define KD_MARK_SHIFT 52
#define KD_MARK_MASK (7UL << KD_MARK_SHIFT)
/*
 * A page that doubtful accesses keep hitting is opened: it gets key 0 and this bit, and the four
 * bits from KD_MARK_SHIFT on hold the key that it had. It still belongs to that key's owner.
 */
#define KD_OPENED (1UL << 56)
#define KD_OUR_BITS (PTE_KEY_MASK | KD_OPENED | (KD_KEYS - 1UL) << KD_MARK_SHIFT)

/* Replace KD_OUR_BITS in an entry, if it still equals `*was`. If not, update `*was`. */
static inline bool kd_swap_our_bits(u64 *entry, u64 *was, u64 bits)
{
	return __atomic_compare_exchange_n(entry, was, (*was & ~KD_OUR_BITS) | bits, false,
					   __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}
#define KD_KEY_TABLES (KD_SEALS_TABLES ? KD_KEY_SEALED : KD_KEY_CORE)
/* A root table takes two pages in a kernel built with page-table isolation. */
#define KD_TABLE_ORDERS 2

/* Marks 1 to 4 are a table's level, 1 for PTEs. They are exact only if tables are sealed. */
enum kd_mark {
	KD_NO_TABLE,
	KD_ROOT = 5,
	/* Allocated but not linked yet. The table gets its level when an entry points to it. */
	KD_LOOSE,
	KD_POOLED,
};

/* Unused blocks, linked through their first words. */
struct kd_free_list {
	void *first;
	u32 count;
	bool locked;
};

static inline __attribute__((always_inline)) enum kd_mark kd_mark_of(u64 entry)
{
	return entry & KD_OPENED ? KD_NO_TABLE : (entry & KD_MARK_MASK) >> KD_MARK_SHIFT;
}

static inline u32 kd_key_of(u64 entry)
{
	return (entry & PTE_KEY_MASK) >> PTE_KEY_SHIFT;
}

/* The key that an entry has, or had before its page was opened. */
static inline u32 kd_owners_key_of(u64 entry)
{
	return entry & KD_OPENED ? entry >> KD_MARK_SHIFT & (KD_KEYS - 1) : kd_key_of(entry);
}

extern u32 kd_top_shift;
extern ulong kofferdam_boot_root;
extern u64 init_top_pgt[];

static inline u32 kd_root_level(void)
{
	return (kd_top_shift - PAGE_SHIFT) / LEVEL_BITS + 1;
}

static inline bool kd_is_link(u64 entry, u32 level)
{
	return level > 1 && (entry & (PTE_PRESENT | PTE_LARGE)) == PTE_PRESENT;
}

static inline __attribute__((always_inline)) u64 *kd_pgtable_of(u64 entry)
{
	return (u64 *)(page_offset_base + (entry & PTE_FRAME));
}

/*
 * The entry that maps a kernel address, or 0. `next` gets the first address that may have another
 * entry. This runs for every freed page, and lookup_address() takes four times as long.
 */
static inline __attribute__((always_inline)) u64 kd_walk(ulong address, ulong *next)
{
	const u64 *table = init_top_pgt;

	for (u32 shift = kd_top_shift;; shift -= LEVEL_BITS) {
		u64 entry = READ_ONCE(table[address >> shift & (LEVEL_ENTRIES - 1)]);

		if (shift == PAGE_SHIFT || (entry & (PTE_PRESENT | PTE_LARGE)) != PTE_PRESENT) {
			*next = (address | ((shift == PAGE_SHIFT ? PAGE_SIZE : PMD_SIZE) - 1)) + 1;
			return entry & PTE_PRESENT ? entry : 0;
		}
		table = (u64 *)(page_offset_base + (entry & PTE_FRAME));
	}
}

/* Call before writing page tables, even through the kernel. Undo with kofferdam_close(). */
static inline u32 kd_open_tables(void)
{
	return KD_SEALS_TABLES ? kd_open(KD_RIGHTS_RETAGGER) : 0;
}

/* The 4 KiB entry that maps an address, or NULL if there is none, as in a large page. */
static inline u64 *kd_small_entry(ulong address)
{
	u32 level;
	u64 *entry = lookup_address(address, &level);

	return level == ENUM__pg_level__PG_LEVEL_4K ? entry : NULL;
}

/* marks.c */
bool kd_is_table(ulong address);
void kd_pgtable_mark(const void *table, enum kd_mark mark);
