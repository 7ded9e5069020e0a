// SPDX-License-Identifier: GPL-2.0
/* The monitor's one shrinker, through which its pools give memory back under pressure. */
#include "pks/rights.h"
#include "main/life_cycle.h"
#include "main/main.h"

#define NAME "kofferdam"
#define DEFAULT_SEEKS 2
#define SHRINK_STOP (~0UL)
/* Pages for one call. Each call that frees any flushes every CPU's TLB. */
#define BATCH 1024

union shrink_control {
	MEMBER(shrink_control, nr_to_scan, ulong);
};

union shrinker {
	BYTES(SIZE__shrinker);
	MEMBER(shrinker, count_objects, ulong (*)(union shrinker *, union shrink_control *));
	MEMBER(shrinker, scan_objects, ulong (*)(union shrinker *, union shrink_control *));
	MEMBER(shrinker, batch, long);
	MEMBER(shrinker, seeks, int);
};

union reclaim_state {
#if OPTIONAL_SIZE__reclaim_state__reclaimed
	MEMBER(reclaim_state, reclaimed, ulong);
#else
#define reclaimed reclaimed_slab
	MEMBER(reclaim_state, reclaimed_slab, ulong);
#endif
};

union reclaiming_task {
	MEMBER(task_struct, reclaim_state, union reclaim_state *);
};

union shrinker *shrinker_alloc(u32 flags, const char *name, ...);
void shrinker_register(union shrinker *shrinker);
void shrinker_free(union shrinker *shrinker);
int register_shrinker(union shrinker *shrinker, const char *name, ...);
void unregister_shrinker(union shrinker *shrinker);

static union shrinker *registered;

static ulong count(union shrinker *shrinker __unused, union shrink_control *control __unused)
{
	ulong pages = 0;

	kd_for_each(pool, kd_life_cycle.pools, kd_life_cycle.pools + KD_MOST_CALLS)
		pages += pool->spare ? pool->spare() : 0;
	return pages;
}

static ulong scan(union shrinker *shrinker __unused, union shrink_control *control)
{
	union reclaim_state *state = ((union reclaiming_task *)current_task())->reclaim_state;
	ulong freed = 0;

	kd_for_each(pool, kd_life_cycle.pools, kd_life_cycle.pools + KD_MOST_CALLS)
		if (pool->shrink && freed < control->nr_to_scan)
			freed += pool->shrink(control->nr_to_scan - freed);
	/* Reclaim counts only reclaim_state as progress, and not what a shrinker returns. */
	if (state)
		state->reclaimed += freed;
	return freed ?: SHRINK_STOP;
}

static void describe(union shrinker *shrinker)
{
	shrinker->count_objects = count;
	shrinker->scan_objects = scan;
	shrinker->batch = BATCH;
	shrinker->seeks = DEFAULT_SEEKS;
}

/* These two need kd_lock. */
int kd_shrinker_start(void)
{
#if HAS__shrinker_alloc
	union shrinker *shrinker = shrinker_alloc(0, NAME);

	if (!shrinker)
		return -ENOMEM;
	describe(shrinker);
	shrinker_register(shrinker);
#else
	static union shrinker own __core_writes;
	union shrinker *shrinker = memset(&own, 0, sizeof(own));

	describe(shrinker);
	if (register_shrinker(shrinker, NAME))
		return -ENOMEM;
#endif
	kd_set(registered, shrinker);
	return 0;
}

/* Waits for every call that is under way. */
void kd_shrinker_stop(void)
{
	if (!registered)
		return;
#if HAS__shrinker_alloc
	shrinker_free(registered);
#else
	unregister_shrinker(registered);
#endif
	kd_set(registered, NULL);
}
