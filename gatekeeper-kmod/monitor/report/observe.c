// SPDX-License-Identifier: GPL-2.0
/*
 * Count what compartments do in an audit or a profile. The counts are in the general
 * heap, so that they cost no change of rights; nothing is decided by them here.
 */
#include "pks/cpu.h"
#include "pks/domain.h"
#include "pks/pages.h"
#include "state/copies.h"
#include "heap/strict/private.h"
#include "report/observe.h"

#define SIGN (1UL << 63)
/* A module's calls are counted for at most this many compartments, the core among them. */
#define PEERS (KD_COMPARTMENTS < 64 ? KD_COMPARTMENTS + 1 : 64)

/* Both bounds are encoded so that they start at 0 and only grow; see widen(). */
struct bounds {
	u64 least, most;
};

/* `peer` is a compartment's number plus 1, or 0 while the row is free. */
struct traffic {
	ulong peer, count;
};

static struct seen {
	ulong calls[KD_EXITS + 1], raises[KD_EXITS + 1];
	struct traffic pointer_calls[KD_MODULES + 1][PEERS], crossings[KD_MODULES + 1][PEERS];
	struct {
		ulong count, gated;
		struct bounds narrow[KD_REGISTER_ARGUMENTS], wide[KD_REGISTER_ARGUMENTS];
	} entries[KD_ENTRIES + 1];
	ulong evaluations[KD_MAX_TESTS];
	/* Observations for which a table had no room. */
	ulong lost;
} *seen;

/* Allocate the counters, before the counting begins. Needs kd_lock. */
int kd_observe_init(void)
{
	if (!seen)
		kd_set(seen, vzalloc(sizeof(*seen)));
	return seen ? 0 : -ENOMEM;
}

/* Give the counters the shared key: strict compartments cannot write the heap. Needs kd_lock. */
int kd_observe_open(void)
{
	return !seen || !kd_is_armed() || kd_retag((ulong)seen, sizeof(*seen), KD_KEY_SHARED)
		       ? 0
		       : -ENOMEM;
}

void kd_observe_exit(void)
{
	vfree(seen);
}

/* A counter for each test of the policy in force. Only after kd_observe_init(). */
ulong *kd_evaluation_counters(void)
{
	return seen->evaluations;
}

/* Any context. */
void kd_observe_loss(void)
{
	atomic_add(seen->lost, 1);
}

static void count_traffic(struct traffic *rows, u32 compartment)
{
	kd_for_each(row, rows, rows + PEERS) {
		ulong found = READ_ONCE(row->peer);

		if ((!found &&
		     __atomic_compare_exchange_n(&row->peer, &found, compartment + 1, false,
						 __ATOMIC_RELAXED, __ATOMIC_RELAXED)) ||
		    found == compartment + 1) {
			atomic_add(row->count, 1);
			return;
		}
	}
	kd_observe_loss();
}

static const char *describe_traffic(struct kd_observation *to, const struct traffic *row)
{
	to->count = load_acquire(row->count);
	return kd_compartment_name(READ_ONCE(row->peer) - 1);
}

/* The counting functions from here to kd_observe_entry() run in any context. */
void kd_observe_call(u32 exit)
{
	atomic_add(seen->calls[exit], 1);
}

void kd_observe_raise(u32 exit)
{
	atomic_add(seen->raises[exit], 1);
}

void kd_observe_pointer_call(const struct kd_sgt_module *module, u32 into)
{
	count_traffic(seen->pointer_calls[module - kd_sgt.modules], into);
}

static void raise_to(u64 *bound, u64 value)
{
	u64 old = READ_ONCE(*bound);

	while (old < value && !__atomic_compare_exchange_n(bound, &old, value, false,
							   __ATOMIC_RELAXED, __ATOMIC_RELAXED))
		;
}

static void widen(struct bounds *bounds, long value)
{
	raise_to(&bounds->least, ~(value ^ SIGN));
	raise_to(&bounds->most, value ^ SIGN);
}

/* Did this call come through an entry gate? If so, `caller` receives the caller's rights. */
static bool is_gated(const struct kd_hook *hook, const struct kd_call *call, u32 *caller)
{
	const struct kd_sgt_module *from = kd_module_at(call->return_address);
	const struct kd_sgt_gate *gate = from ? kd_gate_at(from, call->return_address) : NULL;
	u64 cur_domain = kd_this_cpu->cur_domain;

	*caller = cur_domain;
	/* For an attached module or a copy, this hook is the only gate. */
	if (kd_loaded(hook->module)->presence == KD_ATTACHED || kd_copy_in_use(hook->module))
		return from != hook->module || gate;
	if (from != hook->module || !gate || gate->kind != KD_GATE_ENTRY ||
	    &kd_sgt.entries[from->entries.first + gate->entry] != hook->entry ||
	    (kd_is_armed() && (u32)cur_domain != kd_rights_of(from)))
		return false;
	if (kd_is_strict(cur_domain))
		*caller = kd_stack_of(cur_domain)->activation->caller;
	else
		*caller = call->stack[hook->entry->slots];
	return true;
}

void kd_observe_entry(const struct kd_hook *hook, const struct kd_call *call)
{
	typeof(*seen->entries) *row = &seen->entries[hook->entry - kd_sgt.entries];
	u32 caller;

	for (u32 i = 0; i < KD_REGISTER_ARGUMENTS; i++) {
		widen(&row->narrow[i], (s32)call->arguments[i]);
		widen(&row->wide[i], call->arguments[i]);
	}
	if (is_gated(hook, call, &caller)) {
		atomic_add(row->gated, 1);
		count_traffic(seen->crossings[hook->module - kd_sgt.modules],
			      kd_domain_with(caller).number);
	}
	/* Last, so that a row with a count has bounds. */
	atomic_add(row->count, 1);
}

static void describe_bounds(long pair[2], const struct bounds *bounds)
{
	pair[0] = ~READ_ONCE(bounds->least) ^ SIGN;
	pair[1] = READ_ONCE(bounds->most) ^ SIGN;
}

/* A module's rows are its exits, the peers that it calls, those that call it, then its entries. */
static const char *describe(struct kd_observation *to, const struct kd_sgt_module *module,
			    u32 index)
{
	to->part = 0;
	if (index < module->exits.count) {
		index += module->exits.first;
		to->kind = KD_SEEN_CALL;
		to->part = READ_ONCE(seen->raises[index]);
		to->count = READ_ONCE(seen->calls[index]);
		return kd_sgt.pool + kd_sgt.exits[index].name;
	}
	index -= module->exits.count;
	if (index < PEERS) {
		to->kind = KD_SEEN_POINTER_CALL;
		return describe_traffic(to, &seen->pointer_calls[module - kd_sgt.modules][index]);
	}
	index -= PEERS;
	if (index < PEERS) {
		to->kind = KD_SEEN_CROSSING;
		return describe_traffic(to, &seen->crossings[module - kd_sgt.modules][index]);
	}
	index += module->entries.first - PEERS;
	to->kind = KD_SEEN_ENTRY;
	to->part = READ_ONCE(seen->entries[index].gated);
	to->count = load_acquire(seen->entries[index].count);
	for (u32 i = 0; i < KD_REGISTER_ARGUMENTS; i++) {
		describe_bounds(to->narrow[i], &seen->entries[index].narrow[i]);
		describe_bounds(to->wide[i], &seen->entries[index].wide[i]);
	}
	return kd_sgt.pool + kd_sgt.entries[index].name;
}

void kd_observation_name(struct kd_observation *observation, const struct kd_sgt_module *module,
			 const char *name)
{
	snprintf(observation->name, KD_TEXT_SIZE, "%s", name);
	memcpy(observation->module, module->name, KD_NAME_SIZE);
	memcpy(observation->compartment, kd_compartment_of(module)->name, KD_NAME_SIZE);
}

static u32 rows_of(const struct kd_sgt_module *module)
{
	return module->exits.count + 2 * PEERS + module->entries.count;
}

/* The first index that kd_get_observation() does not use. */
u32 kd_observation_rows(void)
{
	u32 rows = 1;

	kd_for_each(module, kd_sgt.modules, kd_sgt.modules_end)
		rows += rows_of(module);
	return rows;
}

bool kd_get_observation(struct kd_observation *observation)
{
	/* Index 0 is for the count of lost observations. */
	u32 first = 1;

	if (!load_acquire(seen))
		return false;
	if (!observation->index) {
		observation->kind = KD_SEEN_LOST;
		if ((observation->count = READ_ONCE(seen->lost)))
			return true;
		observation->index = first;
	}
	kd_for_each(module, kd_sgt.modules, kd_sgt.modules_end) {
		u32 end = first + rows_of(module);

		for (; observation->index < end; observation->index++) {
			const char *name =
				describe(observation, module, observation->index - first);

			if (!observation->count)
				continue;
			kd_observation_name(observation, module, name);
			return true;
		}
		first = end;
	}
	return false;
}
