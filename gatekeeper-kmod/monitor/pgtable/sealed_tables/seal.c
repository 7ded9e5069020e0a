// SPDX-License-Identifier: GPL-2.0
/*
 * Page tables that the core cannot write. No list of their writers has to be complete, since each
 * write faults and is judged by what it would map. Setters such as native_set_pte() are hooked and
 * need no fault, and a few functions that change many entries have the key for the whole call.
 */
#include "x86/stores.h"
#include "kernel/sleepers.h"
#include "kernel/tasks.h"
#include "pks/cpu.h"
#include "pks/pages.h"
#include "pks/vkeys/vkeys.h"
#include "pks/watch.h"
#include "text/patches.h"
#include "unwind/walk.h"
#include "report/violations.h"
#include "pgtable/pgtable.h"
#include "pgtable/sealed_tables/seal.h"

/* The bits that stay the same when a write only restricts or ages a mapping. */
#define IDENTITY (PTE_FRAME | PTE_KEY_MASK | KD_MARK_MASK | PTE_LARGE | PTE_USER | PTE_PRESENT)
#define AWAIT_ROUNDS 50
#define WRITABLE_CODE "writable code"

/* Until this is set, tables' levels are tracked but nothing is refused. */
static bool is_sealed;

static bool is_judged(void)
{
	return READ_ONCE(is_sealed) && (u32)kd_this_cpu->cur_domain != KD_RIGHTS_RETAGGER;
}

static ulong frame_of(u64 entry, u32 level)
{
	return entry & PTE_FRAME & -LEVEL_SIZE(level);
}

/* Is this the zero page, or a page from which the vDSO reads the time? */
static bool is_for_programs(ulong frame)
{
#define HOLDS(start, end) within(image_address(page_offset_base + frame), start, end) ||
	return KD_USER_PAGES(HOLDS) false;
}

static bool is_writable_code(u64 entry)
{
	return (entry & (PTE_PRESENT | PTE_WRITABLE | PTE_USER)) == (PTE_PRESENT | PTE_WRITABLE) &&
	       kd_key_of(entry) == KD_KEY_CODE;
}

/* The check functions return what is wrong, or NULL. Any context, with writable tables. */
static const char *check_leaf(u64 entry, u32 level)
{
	ulong frame = frame_of(entry, level);
	u32 keys = kd_keys_between(frame, frame + LEVEL_SIZE(level)) ?: 1 << KD_KEY_HEAP;

	/* In a user mapping, the key bits hold the program's own protection key. */
	if (entry & PTE_USER)
		return keys == 1 << KD_KEY_HEAP || (level == 1 && !(entry & PTE_WRITABLE) &&
						    is_for_programs(frame))
			       ? NULL
			       : "a keyed page in user space";
	if (keys != 1u << kd_mapped_key(kd_key_of(entry)) || kd_mark_of(entry))
		return "a mapping without its page's key";
	/* vmap() makes every mapping writable, and the key alone then refuses the write. */
	return is_writable_code(entry) && !(entry & PTE_NX) ? WRITABLE_CODE : NULL;
}

static const char *check_entry(u64 entry, u32 level, struct pt_regs *regs);

/* Check the entries that were written to a table before it had a level. */
static const char *check_content(const u64 *table, u32 level, struct pt_regs *regs)
{
	const char *problem = NULL;

	for (u32 i = 0; i < LEVEL_ENTRIES && !problem; i++)
		if (table[i] & PTE_PRESENT)
			problem = check_entry(table[i], level, regs);
	return problem;
}

static const char *check_link(u64 *table, u32 level, struct pt_regs *regs)
{
	/* Read both before the mark: a table stops counting as unkeyed only after it is marked. */
	bool is_unkeyed = kd_unkeyed_table_link(table, level),
	     may_be_unkeyed = kd_unkeyed_tables_are_lost();
	u64 own = kd_entry_at((ulong)table);
	const char *problem;

	if (kd_mark_of(own) == level)
		return NULL;
	if (kd_mark_of(own) == KD_LOOSE) {
		problem = check_content(table, level, regs);
		if (!problem || !is_judged())
			kd_pgtable_mark(table, level);
		return problem;
	}
	if (is_unkeyed)
		return check_content(table, level, regs);
	/*
	 * An unkeyed table is accepted only if it was in the making at apply, is for hot-plugged
	 * memory, or may be waiting for a walk.
	 */
	if (!own || kd_key_of(own) || !is_judged() ||
	    !(may_be_unkeyed || kd_is_called_by(regs, KD_MAY_LINKER)))
		return "an unknown table";
	kd_unkeyed_tables_request_walk();
	return check_content(table, level, regs);
}

static const char *check_entry(u64 entry, u32 level, struct pt_regs *regs)
{
	return kd_is_link(entry, level) ? check_link(kd_pgtable_of(entry), level - 1, regs)
					: check_leaf(entry, level);
}

/* The direct map is the record of each page's key, so its entries must not lose their keys. */
static bool loses_key(const u64 *slot, u64 old, u64 new, u32 level)
{
	u32 unused;

	if (!(old & PTE_PRESENT) || old & PTE_USER || kd_is_link(old, level) || !kd_key_of(old))
		return false;
	return slot == lookup_address(page_offset_base + frame_of(old, level), &unused) &&
	       (old ^ new) & IDENTITY && !kd_is_link(new, level);
}

/* text_poke() writes code through a mapping of its own, and thunks are added to a live page. */
static bool is_poke(const u64 *slot, u64 new, struct pt_regs *regs)
{
	return !(new & PTE_USER) && kd_is_called_by(regs, KD_MAY_POKER) &&
	       kd_mark_of(kd_entry_at((ulong)slot)) == 1;
}

static const char *check_change(const u64 *slot, u64 old, u64 new, u32 level, struct pt_regs *regs)
{
	if (loses_key(slot, old, new, level))
		return "a change of key";
	if (!(new & PTE_PRESENT))
		return NULL;
	if ((old ^ new) & IDENTITY)
		return check_entry(new, level, regs);
	if (kd_is_link(new, level) || !((new & ~old & PTE_WRITABLE) | (old & ~new & PTE_NX)))
		return NULL;
	return is_writable_code(new) ? WRITABLE_CODE : check_leaf(new & ~KD_MARK_MASK, level);
}

/* `regs` is NULL if no fault has led here. */
static const char *check(const u64 *slot, u64 old, u64 new, struct pt_regs *regs)
{
	u64 own = kd_entry_at((ulong)slot);
	u32 level = kd_mark_of(own);
	const char *problem = "a table that has been freed";

	/* Setters also fill in entries on the stack. But other data has the sealed key too. */
	if (level == KD_NO_TABLE)
		return kd_key_of(own) == KD_KEY_SEALED && is_judged() ? "sealed data" : NULL;
	if (level == KD_LOOSE)
		return NULL;
	if (level != KD_POOLED)
		problem = check_change(slot, old, new, level == KD_ROOT ? kd_root_level() : level,
				       regs);
	return problem && is_judged() && !is_poke(slot, new, regs) ? problem : NULL;
}

static void describe(struct kd_violation *violation, const char *problem)
{
	snprintf(violation->place, KD_TEXT_SIZE, "page table+0x%lx: %s",
		 violation->address % PAGE_SIZE, problem);
}

/* Emulate the store on a copy of the entry, so that no CPU ever sees a value that is refused. */
static const char *attempt(struct pt_regs *regs, struct kd_faulted *faulted)
{
	ulong address = faulted->store.address;
	u64 *slot = (u64 *)(kd_direct_address(address) & -sizeof(u64)), old = READ_ONCE(*slot), new;
	const struct kd_store asked = faulted->store;
	const char *problem;

	if (address % sizeof(u64) + kd_store_size(&asked) > sizeof(u64))
		return "parts of two entries";
	do {
		new = old;
		faulted->store = asked;
		faulted->store.address = (ulong)&new + address % sizeof(u64);
		kd_store_run(&faulted->store);
		if ((problem = check(slot, old, new, regs)))
			return problem;
	} while (!__atomic_compare_exchange_n(slot, &old, new, false, __ATOMIC_SEQ_CST,
					      __ATOMIC_RELAXED));
	kd_store_retire(regs, faulted);
	kd_count(table_writes);
	return NULL;
}

static bool is_kernels(ulong ip)
{
	const union module *module = in_kernel_text(ip) ? NULL : __module_address(ip);

	/* A probed instruction runs from a copy. */
	return !module || is_livepatch(module);
}

/* May the core's write to a table go ahead? If so, `is_done` says whether it has been emulated. */
bool kd_pgtable_write(struct kd_violation *violation, bool *is_done)
{
	u32 mark = kd_mark_of(kd_entry_at(kd_direct_address(violation->address))), previous;
	struct pt_regs *regs = violation->regs;
	const char *problem = "a module's own write";
	struct kd_faulted faulted;

	if (is_kernels(kd_origin(regs->ip)) || !is_sealed) {
		if (!(previous = kd_open(KD_RIGHTS_HANDLER)))
			return true;
		if (kd_store_decode(regs, &faulted) && faulted.store.address == violation->address)
			*is_done = !(problem = attempt(regs, &faulted));
		else
			problem = mark == KD_LOOSE || !is_sealed ? NULL : "a block copy";
		kofferdam_close(previous);
	}
	if (problem)
		describe(violation, problem);
	return !problem;
}

static __attribute__((noinline)) bool refuses(u64 *slot, const char *problem, ulong source)
{
	char place[KD_TEXT_SIZE];
	ulong flags = irq_save();
	const struct kd_rules *rules = load_acquire(kd_rules);
	bool audit = kd_is_auditing(rules);
	struct kd_violation violation = {
		.domain = KD_CORE_DOMAIN,
		.key = KD_KEY_SEALED,
		.source = source,
		.address = (ulong)slot,
		.place = place,
		.owner_name = KD_TABLES_OWNER,
		.access = KD_WRITE,
		.action = audit ? KD_LOGGED : kd_response(rules, KD_CORE_DOMAIN),
	};

	describe(&violation, problem);
	kd_report(&violation);
	irq_restore(flags);
	return !audit;
}

/* In place of native_set_pte() and its like. With a compartment's rights the store faults. */
void kd_hook_set_entry(u64 *slot, u64 new)
{
	u32 previous = kofferdam_open_sealed();
	const char *problem = NULL;

	if (!(kd_this_cpu->cur_domain & KD_WRITE_DISABLE(KD_KEY_SEALED))) {
		u64 old = READ_ONCE(*slot);

		problem = check((u64 *)kd_direct_address((ulong)slot), old, new, NULL);
		kd_count(table_writes);
	}
	if (!problem || !refuses(slot, problem, (ulong)__builtin_return_address(0)))
		WRITE_ONCE(*slot, new);
	kofferdam_close(previous);
}

/* These functions clear, copy or write-protect entries in bulk. What they set is still judged. */
#define BATCH(name)                                                                 \
	long name(long, long, long, long, long, long, long);                        \
	long kd_hook_##name(long a, long b, long c, long d, long e, long f, long g) \
	{                                                                           \
		u32 previous;                                                       \
		long result;                                                        \
		kd_sleeper_enter();                                                 \
		previous = kofferdam_open_sealed();                                 \
		result = name(a, b, c, d, e, f, g);                                 \
		kofferdam_close(previous);                                          \
		kd_sleeper_leave();                                                 \
		return result;                                                      \
	}
KD_TABLE_BATCHES(BATCH)

static bool is_unhooked_call(const struct kd_search *search __unused, ulong address)
{
	return kd_is_unhooked(KD_TABLE_SITES(KD_IS_AFTER) false, address);
}

/* Wait for tasks in an unhooked table allocation, whose table would be refused. Needs kd_lock. */
int kd_pgtables_await_allocations(void)
{
	return kd_await_none(is_unhooked_call, AWAIT_ROUNDS) ? 0 : -EAGAIN;
}

/* These two need kd_lock. */
int kd_pgtables_seal(void)
{
	kd_set(is_sealed, true);
	return 0;
}

void kd_pgtables_unseal(void)
{
	kd_set(is_sealed, false);
	/* Wait for checks under way, which rely on the marks. */
	synchronize_rcu_tasks();
}

/* May this value be loaded into CR3? Any context, and needs no %gs. */
WITHOUT_GS bool kd_is_known_root(ulong cr3)
{
	const u64 *root = kd_pgtable_of(cr3);
	/* Before the mark is read, as in check_link(). */
	bool may_be_unkeyed = kd_unkeyed_table_slot(root) || kd_unkeyed_tables_are_lost();
	ulong next;
	u64 own = kd_walk((ulong)root, &next);

	return !is_sealed || kd_mark_of(own) == KD_ROOT || (may_be_unkeyed && !kd_key_of(own));
}
