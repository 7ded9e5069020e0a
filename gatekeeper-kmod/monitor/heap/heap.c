// SPDX-License-Identifier: GPL-2.0
/* Switch the private heaps on and off, and count what each allocating import has been given. */
#include "kernel/nodes.h"
#include "pks/rights.h"
#include "state/in_force.h"
#include "state/loaded.h"
#include "heap/heap.h"
#include "heap/pools.h"

/* One for each CPU, in the general heap, so that a compartment counts with its own rights. */
struct tally {
	long users;
	struct {
		ulong bytes, keyed;
	} exits[KD_ALLOCATORS];
} __attribute__((aligned(64)));

bool kd_private_keys[KD_OWNERS];

static struct tally *tallies;
static bool on;
/* Modules whose earlier caches have been looked for. */
static bool followed[KD_MODULES + 1];

static struct tally *own_tally(void)
{
	return &tallies[cpu_number()];
}

bool kd_heap_is_on(void)
{
	return READ_ONCE(on);
}

long *kd_heap_enter(void)
{
	long *users;

	if (!load_acquire(on))
		return NULL;
	users = &own_tally()->users;
	atomic_add(*users, 1);
	if (READ_ONCE(on))
		return users;
	kd_heap_leave(users);
	return NULL;
}

void kd_heap_leave(long *users)
{
	if (users)
		atomic_add(*users, -1);
}

void kd_heap_count(const struct kd_sgt_exit *exit, ulong bytes, bool keyed)
{
	struct tally *tally = own_tally();

	atomic_add(tally->exits[exit->allocator].bytes, bytes);
	if (keyed)
		atomic_add(tally->exits[exit->allocator].keyed, bytes);
}

int kd_heap_init(void)
{
	tallies = vzalloc(nr_cpu_ids * sizeof(*tallies));
	return tallies ? 0 : -ENOMEM;
}

/* Call after the pools, the threads and the shrinker have been started. */
int kd_heap_start(void)
{
	kd_for_each(tally, tallies, tallies + nr_cpu_ids)
		memset(tally->exits, 0, sizeof(tally->exits));
	kd_set(on, true);
	kd_heap_follow();
	return 0;
}

/* The rules have changed. Needs the monitor's rights. */
void kd_heap_review(void)
{
	for (u32 number = 0; number < kd_core_number(); number++)
		kd_for_each_key(key, &kd_sgt.compartments[number])
			WRITE_ONCE(kd_private_keys[key],
				   kd_rules && kd_rules->policy->compartments[number].private_heap);
}

/* A mask of the KD_WAY_* by which a module allocates from closed heaps, or from the others. */
static u32 ways_of(const struct kd_sgt_module *row, bool is_closed)
{
	u32 ways = 0;

	kd_for_each_row(exit, kd_sgt.exits, row->exits)
		ways |= (kd_wants_closed_heap(exit) == is_closed) << exit->way;
	return ways;
}

static void prepare_heap(const struct kd_sgt_compartment *compartment, u32 heap, u32 ways)
{
	const u32 kmalloc = 1 << KD_WAY_KMALLOC | 1 << KD_WAY_KVMALLOC | 1 << KD_WAY_COPY;
	const u32 pages = 1 << KD_WAY_PAGES | 1 << KD_WAY_PAGES_ADDRESS | 1 << KD_WAY_PAGES_BULK;

	if (ways & kmalloc)
		kd_caches_create(compartment, heap);
	/* Fill the pools now, since the module's first allocation may be atomic. */
	for (u32 node = 0; node < nr_node_ids; node++)
		if (ways & (kmalloc | pages | 1 << KD_WAY_NEW_CACHE) && kd_node_has_memory(node))
			kd_pool_prime(heap, node, GFP_KERNEL);
}

/* Give each loaded module its caches and pools. If memory is short, it uses the general heap. */
void kd_heap_follow(void)
{
	kd_for_each(row, kd_sgt.modules, kd_sgt.modules_end) {
		const struct kd_sgt_compartment *compartment = kd_compartment_of(row);
		const union module *module = kd_loaded(row)->module;

		if (!on || !module || !kd_private_keys[compartment->key] ||
		    followed[row - kd_sgt.modules])
			continue;
		kd_set(followed[row - kd_sgt.modules], true);
		kd_for_each_key(key, compartment)
			prepare_heap(compartment, key, ways_of(row, false));
		prepare_heap(compartment, kd_closed_heap(compartment->key), ways_of(row, true));
		if (ways_of(row, false) >> KD_WAY_NEW_CACHE & 1 && !row->is_built_in)
			kd_caches_adopt(row);
	}
}

/* The module is going. What it has not freed stays in the pool. */
void kd_heap_forget(const struct kd_sgt_module *row)
{
	kd_caches_forget(row);
	kd_set(followed[row - kd_sgt.modules], false);
}

/* From here on no page gets a key, and those that are freed wait in their pools. */
void kd_heap_stop(void)
{
	kd_set(on, false);
	/* After this, any kd_heap_enter() that has not been counted sees the store. */
	kick_all_cpus_sync();
	for (u32 cpu = 0; cpu < nr_cpu_ids; cpu++)
		while (load_acquire(tallies[cpu].users))
			msleep(10);
}

/* Call once no page has a key. Objects in use stay, in the general heap. */
void kd_heap_dissolve(void)
{
	kd_pools_dissolve();
	kd_caches_dissolve();
	memset(followed, 0, sizeof(followed));
}

void kd_heap_exit(void)
{
	vfree(tallies);
}

bool kd_get_allocator(struct kd_allocator *allocator)
{
	/* kofferdam-ctl asks for the allocators in order, so resume from the last one. */
	static const struct kd_sgt_exit *last __core_writes;
	bool follows = within((ulong)last, kd_sgt.exits, kd_sgt.exits_end) &&
		       last->allocator < allocator->index;

	kd_for_each(exit, follows ? last : kd_sgt.exits, kd_sgt.exits_end) {
		if (!on || !exit->way || exit->allocator != allocator->index)
			continue;
		last = exit;
		*allocator = (struct kd_allocator){ .index = allocator->index,
						    .is_apart = exit->way >= KD_WAY_PER_CPU,
						    .never_escapes = exit->never_escapes };
		kd_for_each(tally, tallies, tallies + nr_cpu_ids) {
			/* Read `keyed` first, so that it never exceeds `bytes`. */
			allocator->keyed += load_acquire(tally->exits[exit->allocator].keyed);
			allocator->bytes += load_acquire(tally->exits[exit->allocator].bytes);
		}
		memcpy(allocator->module, kd_sgt.modules[exit->module].name, KD_NAME_SIZE);
		snprintf(allocator->function, KD_TEXT_SIZE, "%s", kd_sgt.pool + exit->name);
		return true;
	}
	return false;
}
