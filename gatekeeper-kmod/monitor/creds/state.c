// SPDX-License-Identifier: GPL-2.0
/* The order in which credentials are sealed and released, and their figures for `status`. */
#include "kernel/sleepers.h"
#include "kernel/tasks.h"
#include "pks/cpu.h"
#include "pks/pages.h"
#include "state/state.h"
#include "events/ring.h"
#include "creds/creds.h"

#define AWAIT_ROUNDS 10

struct kd_sealed *kd_sealed;
bool kd_creds_on, kd_creds_sealed;
/* How many times the pool has been turned on. */
static ulong starts;

/* Turn interrupts off and open the sealed key, until kd_leave(). Any context and any rights. */
struct kd_held kd_creds_enter(void)
{
	struct kd_held held = kd_enter_sealed();

	if (held.rights)
		kd_count(cred_openings);
	return held;
}

/* Open the sealed key but leave interrupts alone, so the caller may sleep before it closes. */
u32 kd_creds_open(void)
{
	struct kd_held held = kd_creds_enter();

	kd_sleeper_enter();
	irq_restore(held.flags);
	return held.rights;
}

void kd_creds_close(u32 previous)
{
	kd_sleeper_leave();
	kofferdam_close(previous);
}

static bool make_sealed_state(void)
{
	const ulong line = sizeof(struct kd_cred_node);
	ulong cpu_bytes = sizeof(struct kd_cred_cpu) + nr_node_ids * sizeof(struct kd_cred_list);
	ulong bytes;
	struct kd_sealed *sealed;

	_Static_assert(sizeof(*sealed) <= PAGE_SIZE, "the sealed state has outgrown its page");
	cpu_bytes = (cpu_bytes + line - 1) / line * line;
	bytes = PAGE_SIZE + nr_node_ids * line + nr_cpu_ids * cpu_bytes;
	if (!(sealed = vzalloc(bytes)))
		return false;
	sealed->nodes = (void *)sealed + PAGE_SIZE;
	sealed->cpus = sealed->nodes + nr_node_ids;
	sealed->cpu_bytes = cpu_bytes;
	for (u32 node = 0; node < nr_node_ids; node++)
		sealed->nodes[node].source = node;
	kd_set(kd_sealed, sealed);
	return kd_cred_batches_start(sealed) && kd_retag((ulong)sealed, bytes, KD_KEY_SEALED);
}

static bool is_unhooked_call(const struct kd_search *search __unused, ulong address)
{
	return kd_is_unhooked(KD_CRED_SITES(KD_IS_AFTER) false, address);
}

/* Called with the hooks in and the heaps on. Nothing is refused before kd_creds_seal(). */
int kd_creds_start(void)
{
	kd_for_each_possible_cpu(cpu)
		kd_cpu(cpu)->cred_openings = kd_cpu(cpu)->cred_faults = 0;
	/* A task asleep in an unhooked allocation would get an unkeyed, uncommittable cred. */
	if (!kd_await_none(is_unhooked_call, AWAIT_ROUNDS))
		return -EAGAIN;
	if (!make_sealed_state() || !kd_shadow_start())
		return -ENOMEM;
	kd_ref_caches_start();
	kd_cred_pool_start();
	kd_set(starts, starts + 1);
	kd_set(kd_creds_on, true);
	/* After this, every cred from the kernel's cache is filled in, and none returns to it. */
	synchronize_rcu_tasks();
	return 0;
}

static bool seal(struct kd_early_creds *found)
{
	if (!kd_creds_adopt(found))
		return false;
	kd_creds_enrol_tasks();
	kd_set(kd_creds_sealed, true);
	/* Refilling also takes the free slots beside the adopted creds. */
	kd_cred_pool_fill();
	return true;
}

/* The value of `starts` if the pool is on but creds are not yet sealed, or 0. Needs kd_lock. */
static ulong unsealed_start(void)
{
	return kd_creds_on && !kd_creds_sealed ? starts : 0;
}

/*
 * The last step of apply. Takes kd_lock, but drops it for the search, whose time grows with memory.
 * Meanwhile modules can load, and another request may revert.
 */
void kd_creds_seal(void)
{
	struct kd_early_creds found = {};
	ulong start;
	bool is_whole;

	mutex_lock(&kd_lock);
	start = unsealed_start();
	mutex_unlock(&kd_lock);
	if (!start)
		return;
	is_whole = kd_creds_find(&found);
	mutex_lock(&kd_lock);
	if (unsealed_start() == start && !(is_whole && seal(&found)))
		kd_notice("there is not enough memory to seal credentials; apply again");
	mutex_unlock(&kd_lock);
	vfree(found.addresses);
}

/* Nothing is refused from here on. The pool still takes back what is freed. */
void kd_creds_stop(void)
{
	kd_set(kd_creds_sealed, false);
	kd_set(kd_creds_on, false);
	kick_all_cpus_sync();
	kd_shadow_stop();
	kd_ref_caches_empty();
}

/* Called once no page has a key. Creds in use stay where they are. */
void kd_creds_dissolve(void)
{
	if (!kd_sealed)
		return;
	kd_cred_batches_dissolve();
	kd_cred_pool_dissolve();
	kd_ref_caches_dissolve();
	kd_shadow_dissolve();
	kd_creds_disown();
	vfree(kd_sealed);
	kd_sealed = NULL;
}

/* Runs in the refill thread. Returns the jiffies until it is due again, or 0. */
long kd_creds_work(void)
{
	long pool, ref_caches;

	if (!READ_ONCE(kd_creds_on))
		return 0;
	kd_shadow_work();
	pool = kd_cred_pool_work();
	ref_caches = kd_ref_caches_work();
	return pool && (!ref_caches || pool < ref_caches) ? pool : ref_caches;
}

static bool is_unkeyed(union task_struct *task, const struct kd_search *search __unused)
{
	union cred *cred = READ_ONCE(kd_creds_of(task)->real_cred);

	return cred && cred != &init_cred && kd_cred_at((ulong)cred) != cred;
}

static bool is_any(union task_struct *task __unused, const struct kd_search *search __unused)
{
	return true;
}

bool kd_creds_check(struct kd_creds *creds)
{
	struct kd_search tasks = {}, unkeyed = {};

	if (!kd_creds_sealed)
		return false;
	__rcu_read_lock();
	kd_search_tasks(&tasks, is_any);
	kd_search_tasks(&unkeyed, is_unkeyed);
	__rcu_read_unlock();
	*creds = (struct kd_creds){
		.tasks = tasks.count,
		.unkeyed = unkeyed.count,
		.adopted = kd_adopted_count,
		.pool_bytes = READ_ONCE(kd_sealed->objects) * cred_jar->size,
	};
	kd_for_each_possible_cpu(cpu) {
		creds->openings += READ_ONCE(kd_cpu(cpu)->cred_openings);
		creds->faults += READ_ONCE(kd_cpu(cpu)->cred_faults);
	}
	return true;
}
