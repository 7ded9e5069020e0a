// SPDX-License-Identifier: GPL-2.0
/* The order in which credentials are sealed and released, and the checker. */
#include "monitor.h"

#define STRAY_ROUNDS 10

struct kd_vault *kd_vault;
bool kd_creds_on, kd_creds_sealed;

/* Any context and any rights. kd_leave() undoes it. */
struct kd_held kd_creds_enter(void)
{
	struct kd_held held = kd_enter_sealed();

	if (held.rights)
		kd_count(cred_openings);
	return held;
}

/* The same with interrupts as they were, so the caller may sleep until it closes. */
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

static bool make_vault(ulong roll_bytes)
{
	struct kd_vault *vault = vzalloc(PAGE_SIZE + roll_bytes);

	if (!vault)
		return false;
	vault->roll = (void *)vault + PAGE_SIZE;
	kd_set(kd_vault, vault);
	return kd_retag((ulong)vault, PAGE_SIZE + roll_bytes, KD_KEY_SEALED);
}

static bool is_unhooked_call(const struct kd_search *search __unused, ulong address)
{
	return kd_is_unhooked(KD_CRED_SITES(KD_IS_AFTER) false, address);
}

static bool enrol(union task_struct *task, const struct kd_search *search __unused)
{
	kd_creds_claim(task, false);
	return !kd_row_of(task, true);
}

static bool claim_drafts(union task_struct *task, const struct kd_search *search __unused)
{
	kd_creds_claim(task, true);
	return false;
}

/* All CPUs stopped. */
static int enrol_all(void *unused __unused)
{
	struct kd_held held = kd_creds_enter();
	struct kd_search homeless = {};

	kd_search_tasks(&homeless, enrol);
	kd_search_tasks(&(struct kd_search){}, claim_drafts);
	kd_leave(held);
	return homeless.count ? -ENOMEM : 0;
}

/* The hooks are in, and the heaps are on. */
int kd_creds_start(void)
{
	ulong roll_bytes = kd_roll_bytes();
	int error;

	kd_for_each_possible_cpu(cpu)
		kd_cpu(cpu)->cred_openings = kd_cpu(cpu)->cred_faults = 0;
	/* One that sleeps on would get a cred with no key, which could not be committed. */
	kd_await_none(is_unhooked_call, STRAY_ROUNDS);
	if (!make_vault(roll_bytes) || !kd_cred_pool_start())
		return -ENOMEM;
	kd_roll_start(roll_bytes);
	kd_set(kd_creds_on, true);
	/* After this every cred of the kernel's own is filled in, and none goes back to it. */
	synchronize_rcu_tasks();
	if ((error = kd_creds_adopt() ?: kd_stop_machine(enrol_all, NULL)))
		return error;
	kd_set(kd_creds_sealed, true);
	kd_keeper_wake();
	return 0;
}

/* Nothing is refused from here on. The pool still takes back what is freed. */
void kd_creds_stop(void)
{
	kd_set(kd_creds_sealed, false);
	kd_set(kd_creds_on, false);
	kick_all_cpus_sync();
	kd_roll_stop();
	kd_stashes_empty();
}

/* No page has a key any more. Creds in use stay where they are. */
void kd_creds_dissolve(void)
{
	if (!kd_vault)
		return;
	kd_cred_pool_dissolve();
	kd_creds_disown();
	vfree(kd_vault);
	kd_vault = NULL;
}

/* In the keeper. Returns in how many jiffies it is due again, or 0. */
long kd_creds_tend(void)
{
	if (!READ_ONCE(kd_creds_on))
		return 0;
	kd_cred_pool_tend();
	return kd_stashes_tend();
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
		.pool_bytes = READ_ONCE(kd_vault->objects) * cred_jar->size,
	};
	kd_for_each_possible_cpu(cpu) {
		creds->openings += READ_ONCE(kd_cpu(cpu)->cred_openings);
		creds->faults += READ_ONCE(kd_cpu(cpu)->cred_faults);
	}
	return true;
}
