// SPDX-License-Identifier: GPL-2.0
/* Decide whether a doubtful access goes ahead, count it, and report each site once. */
#include "memory.h"
#include "kernel/modules.h"
#include "text/patches.h"
#include "unwind/walk.h"
#include "report/doubtful.h"
#include "report/violations.h"

#define SITE_BITS 12
/* Linear probing: a site lies within this many rows of the one that it hashes to. */
#define WINDOW 64
/* A site that has faulted this often is hot. */
#define HOT 16

/* The instruction and its caller in a module, as the low halves of their addresses; or 0. */
static u64 sites[(1 << SITE_BITS) + WINDOW] __core_writes;
/* Each site's fault count stops at HOT, so that a hot site writes nothing that CPUs share. */
static u8 faults[ARRAY_SIZE(sites)] __core_writes;
static bool is_reported[ARRAY_SIZE(sites)] __core_writes;
static ulong site_count __core_writes;

static struct tally {
	ulong accesses;
} __attribute__((aligned(64))) * tallies;

int kd_doubtful_init(void)
{
	return (tallies = vzalloc(nr_cpu_ids * sizeof(*tallies))) ? 0 : -ENOMEM;
}

void kd_doubtful_exit(void)
{
	vfree(tallies);
}

static void forget(u32 row)
{
	WRITE_ONCE(faults[row], 0);
	WRITE_ONCE(is_reported[row], false);
	store_release(sites[row], 0);
}

/* Forget all sites and counts. Protection must be off. */
void kd_doubtful_reset(void)
{
	for (u32 row = 0; row < ARRAY_SIZE(sites); row++)
		forget(row);
	memset(tallies, 0, nr_cpu_ids * sizeof(*tallies));
	site_count = 0;
}

/* Forget the sites of a module that is unloading, so the next one there gets its own reports. */
void kd_doubtful_forget(const union module *module)
{
	for (u32 row = 0; row < ARRAY_SIZE(sites); row++) {
		u64 site = READ_ONCE(sites[row]);
		const union module *caller = site ? kd_module_of((s32)site) : NULL;

		/* A caller in no module may have been in init code, which is gone. */
		if (caller == module || (site && !caller && in_module_area((s32)site)))
			forget(row);
	}
}

void kd_doubtful_status(struct kd_status *status)
{
	kd_for_each(tally, tallies, tallies + nr_cpu_ids)
		status->doubtful_accesses += READ_ONCE(tally->accesses);
	status->doubtful_sites = READ_ONCE(site_count);
}

/* Returns the site's row, which it adds if need be; or -1 if there is no room. */
static int row_of(u64 site)
{
	u32 first = hash_address(site, SITE_BITS);

	for (u32 row = first; row < first + WINDOW; row++)
		if (READ_ONCE(sites[row]) == site)
			return row;
	for (u32 row = first; row < first + WINDOW; row++) {
		u64 found = 0;

		if (READ_ONCE(sites[row]) && READ_ONCE(sites[row]) != site)
			continue;
		if (__atomic_compare_exchange_n(&sites[row], &found, site, false, __ATOMIC_ACQUIRE,
						__ATOMIC_RELAXED))
			atomic_add(site_count, 1);
		if (!found || found == site)
			return row;
	}
	return -1;
}

/*
 * Count an access that is going ahead, report it if it is its site's first, and set `is_hot`. A
 * site that finds the table full is only counted. Needs the core's rights, and interrupts off.
 */
void kd_note_doubtful(struct kd_violation *violation)
{
	ulong source = kd_origin(violation->source);
	int row;

	violation->action = KD_ALLOWED;
	violation->caller = kd_module_caller(violation->regs) ?: source;
	row = row_of(source << 32 | (u32)violation->caller);
	atomic_add(tallies[cpu_number()].accesses, 1);
	violation->is_hot = row < 0 || READ_ONCE(faults[row]) >= HOT;
	if (!violation->is_hot)
		WRITE_ONCE(faults[row], READ_ONCE(faults[row]) + 1);
	/* A report that would push an unread violation out of the ring waits for a later access. */
	if (row >= 0 && !READ_ONCE(is_reported[row]) && kd_events_have_room() &&
	    !__atomic_exchange_n(&is_reported[row], true, __ATOMIC_RELAXED))
		kd_report(violation);
}

/* Does the policy refuse the doubtful accesses of this domain? Interrupts off. */
bool kd_refuses_doubtful(struct kd_domain domain)
{
	const struct kd_rules *rules = load_acquire(kd_rules);

	if (!rules)
		return false;
	return kd_is_core(domain) ? rules->policy->header->preamble.outside_refuses_doubtful
				  : rules->policy->compartments[domain.number].refuses_doubtful;
}

/*
 * Returns true if the access may go ahead, and has then counted it. Otherwise the caller treats it
 * as a violation. Needs the core's rights, and interrupts off.
 */
bool kd_allow_doubtful(struct kd_violation *violation)
{
	if (kd_refuses_doubtful(violation->domain))
		return false;
	kd_note_doubtful(violation);
	return true;
}
