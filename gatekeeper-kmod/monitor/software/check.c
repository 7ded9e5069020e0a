// SPDX-License-Identifier: GPL-2.0
/*
 * A copy has found that the filter may forbid a write. Look at the owners of the pages, and hand
 * any that is not open to the compartment to the judge of key faults.
 */
#include "x86/stores.h"
#include "pks/domain.h"
#include "pks/filter.h"
#include "pks/owner.h"
#include "pks/strict/level.h"
#include "pks/vkeys/vkeys.h"
#include "state/loaded.h"
#include "heap/pools.h"
#include "judge/access.h"
#include "judge/judge.h"
#include "copies/copies.h"
#include "creds/creds.h"
#include "trap/runaway.h"
#include "software/software.h"

/* For each 4 GiB of address space, how many false alarms pass after one that could not be cured. */
#define PATIENCE 16
/* The nop after a call of kofferdam_check_helper has this many bytes before its description. */
#define NOTE_OPCODE_SIZE 3
/* The memory operand of movdir64b is its source, and not what it writes. */
#define OP_MOVDIR64B 0xf8380f
#define CACHE_LINE 64
#define OP_INS 0x6c
#define PART(description, name) ((description) >> KD_HELPER_##name & 0xf)

enum result {
	ALLOWED,
	REFUSED,
	/* The monitor has made a part of the write, or opened a page. */
	LOOK_AGAIN,
};

static struct tally {
	ulong slow_checks;
	/* The module that last took the slow path, and so is likely to be next. */
	const struct kd_sgt_module *module;
	u32 patience;
} __attribute__((aligned(64))) * tallies;

int kd_software_init(void)
{
	return (tallies = vzalloc(nr_cpu_ids * sizeof(*tallies))) ? 0 : -ENOMEM;
}

void kd_software_exit(void)
{
	vfree(tallies);
}

void kd_software_status(struct kd_status *status)
{
	kd_for_each(tally, tallies, tallies + nr_cpu_ids)
		status->slow_checks += READ_ONCE(tally->slow_checks);
}

/* The filter has raised a false alarm. Its byte may be out of date, or shared with another page. */
static void refresh_filter(ulong address, u8 mask)
{
	struct tally *tally = &tallies[cpu_number()];

	if (!(READ_ONCE(*kd_filter_byte(address)) & mask))
		return;
	if (tally->patience)
		tally->patience--;
	else if (!kd_loop_is_running() && !kd_filter_refresh(address, kd_is_guard_page))
		tally->patience = PATIENCE * kd_filter_windows();
}

/* How far a verdict that allows the write at this address holds. */
static ulong allowed_bytes(const struct kd_write *write, ulong address, u32 owner)
{
	ulong rest = PAGE_SIZE - address % PAGE_SIZE;

	if (!write->is_range || kd_is_auditing(load_acquire(kd_rules)))
		return rest;
	if (owner != KD_KEY_CORE && owner < KD_KEY_FIRST_COMPARTMENT)
		return sizeof(u64);
	return kd_room_before_closed(address, owner, rest) ?: sizeof(u64);
}

/*
 * Under PKS, a store to a cred faults whoever makes it, and is judged then. A sharing group's key
 * is open to its members.
 */
static bool is_left_to_keys(const struct kd_write *write, ulong address, u32 owner)
{
	u32 rights = kd_rights_of(write->module);

	return kd_is_armed() && ((kd_is_for_creds(owner, address) && !kd_is_table(address)) ||
				 (KD_STRICT && !kd_vkey_of(rights) && !kd_is_vkey(owner) &&
				  !(rights & KD_WRITE_DISABLE(owner))));
}

static enum result judge(const struct kd_write *write)
{
	u32 own = kd_compartment_of(write->module)->key, mask = kd_filter_mask(own);
	bool is_open = true;
	ulong next;

	if (kd_loop_continues(write)) {
		if (write->regs->ip == write->ip)
			kd_access_drop(write->regs, KD_WRITE);
		return REFUSED;
	}
	for (ulong at = write->start; at - write->start < write->size && (long)at < 0; at = next) {
		u64 entry = kd_walk(at, &next);
		u32 owner = kd_owner_of(entry);
		enum kd_outcome outcome;

		/* The write faults here, as it would on a stock kernel. */
		if (!entry)
			break;
		if (owner == own || !kd_filter_bits(entry))
			continue;
		is_open = false;
		if (is_left_to_keys(write, at, owner))
			continue;
		outcome = kd_judge_fault(write->regs, PF_WRITE | PF_KEY, at, owner,
					 kd_rights_of(write->module));
		if (outcome == KD_FOLLOW)
			kd_loop_refused(write, at);
		if (write->regs->ip != write->ip)
			return REFUSED;
		if (outcome == KD_RESUME)
			return LOOK_AGAIN;
		next = at + allowed_bytes(write, at, owner);
	}
	if (is_open && write->size)
		refresh_filter(write->start + write->size - 1, mask);
	return ALLOWED;
}

/* The module whose copy is at an address, or NULL: a task can linger in one after a revert. */
static const struct kd_sgt_module *module_of(ulong address)
{
	struct tally *tally = &tallies[cpu_number()];
	const struct kd_sgt_module *module = READ_ONCE(tally->module);

	if (!module || !kd_in_span(&kd_loaded(module)->copy, address))
		WRITE_ONCE(tally->module, module = kd_module_at(address));
	return module;
}

/* Is there anything to judge? */
static bool begin(struct kd_write *write, struct pt_regs *regs)
{
	const struct kd_sgt_module *module = module_of(regs->ip);

	*write = (struct kd_write){ module, regs, .ip = regs->ip };
	if (!module || !READ_ONCE(kd_filter_on))
		return false;
	tallies[cpu_number()].slow_checks++;
	return true;
}

static ulong saturated(ulong count, u32 shift)
{
	return count > ~0UL >> shift ? ~0UL : count << shift;
}

static bool is_string_store(u32 opcode)
{
	return (opcode & ~1) == OP_MOVS || (opcode & ~1) == OP_STOS || (opcode & ~1) == OP_INS;
}

/* A rare store is judged by its first byte, or not at all if that is uncertain. */
static void locate(struct kd_write *write)
{
	struct pt_regs *regs = write->regs;
	struct kd_faulted faulted;
	union insn insn;

	write->size = 0;
	if (kd_store_decode(regs, &faulted)) {
		write->start = faulted.store.address;
		write->size = kd_store_size(&faulted.store);
	} else if (!kd_insn_decode(&insn, regs)) {
		return;
	} else if (BYTES_AT(insn, OFFSET__insn__vex_prefix) && !kd_access_is_named(regs)) {
		write->size = kd_vector_store_locate(regs, kd_read_opmask, &write->start);
	} else if (opcode_of(&insn) == OP_MOVDIR64B) {
		write->start = *kd_register_at(regs, register_number_of(&insn));
		write->size = CACHE_LINE;
	} else if (BYTES_AT(insn, OFFSET__insn__modrm)) {
		write->start = kd_operand_address(&insn, regs);
		write->size = 1;
	} else if (is_string_store(opcode_of(&insn))) {
		u32 width = opcode_of(&insn) & 1 ? insn.opnd_bytes : 1;

		write->is_range = true;
		write->size =
			saturated(insn_has_rep_prefix(&insn) ? regs->cx : 1, __builtin_ctz(width));
		write->start =
			regs->flags & X86_EFLAGS_DF ? regs->di + width - write->size : regs->di;
	}
}

/*
 * Under PKS a copy has its caller's rights. Take those that the judge expects, with readable code.
 * Hand the result to close_code().
 */
static u32 open_code(void)
{
	u32 previous = KD_SOFTWARE_COMPARTMENTS && kd_is_armed() ? (u32)kd_this_cpu->cur_domain : 0;

	if (previous)
		kd_switch_rights(KD_RIGHTS_READER);
	return previous;
}

/* A task that is being ended goes with the core's rights. */
static void close_code(u32 previous, const struct pt_regs *regs)
{
	if (previous)
		kd_switch_rights(kd_is_ending(regs) ? KD_RIGHTS_CORE : previous);
}

/* regs->ip is the store. If that is refused, it is skipped. */
void kd_check_store(struct pt_regs *regs)
{
	struct kd_write write;
	u32 previous;

	if (!begin(&write, regs))
		return;
	previous = open_code();
	do
		locate(&write);
	while (judge(&write) == LOOK_AGAIN);
	close_code(previous, regs);
}

static ulong size_for_helper(u32 description, ulong count)
{
	switch (PART(description, EXTENT)) {
	case KD_EXTENT_COUNT:
		return saturated(count, PART(description, SHIFT));
	case KD_EXTENT_NARROW_COUNT:
		return (ulong)(u32)count << PART(description, SHIFT);
	case KD_EXTENT_PAGE:
		return PAGE_SIZE;
	case KD_EXTENT_BYTE_IF_COUNT:
		return count != 0;
	}
	return 1;
}

/* No gate asks the monitor about a call that stays in its module, so that is allowed here. */
static u32 describe_target(ulong site, ulong target)
{
	const struct kd_sgt_module *module = module_of(site);
	const struct kd_rules *rules = load_acquire(kd_rules);

	if (module && kd_target_is_allowed(module, target))
		return 0;
	if (module && module == kd_module_at(target) && rules && !rules->counts)
		kd_target_allow(module, target);
	return kd_helper_at(target);
}

/*
 * regs->ip is a nop that describes the call. Sets ZF if the call may go ahead, and otherwise gives
 * the module the result of one that has failed.
 */
void kd_check_helper(struct pt_regs *regs)
{
	u32 previous = open_code(), description = *(const u32 *)(regs->ip + NOTE_OPCODE_SIZE);
	enum result result = ALLOWED;
	struct kd_write write;
	ulong count;

	if (PART(description, EXTENT) == KD_EXTENT_INDIRECT)
		description =
			describe_target(regs->ip, *kd_register_at(regs, PART(description, BUFFER)));
	count = *kd_register_at(regs, PART(description, COUNT));
	if (description && begin(&write, regs)) {
		write.start = *kd_register_at(regs, PART(description, BUFFER));
		write.size = size_for_helper(description, count);
		write.is_range = true;
		while ((result = judge(&write)) == LOOK_AGAIN)
			;
	}
	close_code(previous, regs);
	regs->flags = (regs->flags & ~X86_EFLAGS_ZF) | (result == ALLOWED ? X86_EFLAGS_ZF : 0);
	if (result == REFUSED) {
		const ulong results[] = { [KD_FAILURE_BUFFER] = write.start,
					  [KD_FAILURE_COUNT] = count,
					  [KD_FAILURE_ZERO] = 0,
					  [KD_FAILURE_EFAULT] = -EFAULT };

		regs->ax = results[PART(description, FAILURE) % ARRAY_SIZE(results)];
	}
}
