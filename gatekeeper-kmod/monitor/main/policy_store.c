// SPDX-License-Identifier: GPL-2.0
/* Take a policy from its module, check it, and keep it. */
#include "pks/pages.h"
#include "state/in_force.h"
#include "state/state.h"
#include "views/views.h"
#include "main/policy_store.h"

/* The policy in force, and the one on offer or last in force. */
static struct stored {
	struct kd_policy policy;
	/* From vmalloc. Has the monitor's key whenever the monitor's static data does. */
	void *data;
	ulong size;
} stored[2];

static bool is_sound_test(const struct kd_policy *policy, const struct kd_function *function,
			  const struct kd_test *test)
{
	return test->kind <= KD_TEST_RESULT && test->depth <= KD_MAX_OFFSETS &&
	       test->position < KD_REGISTER_ARGUMENTS + function->slots && test->size &&
	       test->size <= sizeof(u64) && test->shift + test->bits <= 8 * test->size &&
	       !test->subject[KD_NAME_SIZE - 1] &&
	       kd_rows_fit(test->ranges, KD_COUNT(policy, ranges));
}

static bool is_sound_function(const struct kd_policy *policy, const struct kd_function *function)
{
	if (function->module[KD_NAME_SIZE - 1] || function->name[KD_TEXT_SIZE - 1] ||
	    function->build_id.size > sizeof(function->build_id.bytes) ||
	    function->slots > KD_MAX_SLOTS || function->copy_size > KD_MAX_COPY ||
	    function->copy_position >= KD_REGISTER_ARGUMENTS + function->slots ||
	    !kd_rows_fit(function->tests, KD_COUNT(policy, tests)))
		return false;
	kd_for_each_row(test, policy->tests, function->tests)
		if (!is_sound_test(policy, function, test))
			return false;
	return true;
}

static bool is_core_data(ulong offset, ulong size)
{
#define HOLDS(start, end) \
	((ulong)((start) - _stext) <= offset && offset + size <= (ulong)((end) - _stext)) ||
	return KD_CORE_DATA(HOLDS) false;
}

static const char *check_rows(const struct kd_policy *policy)
{
	if (KD_COUNT(policy, tests) > KD_MAX_TESTS ||
	    KD_COUNT(policy, functions) > KD_MAX_FUNCTIONS ||
	    KD_COUNT(policy, compartments) != kd_core_number())
		return "its counts are out of range";
	kd_for_each(function, policy->functions, policy->functions_end)
		if (!is_sound_function(policy, function))
			return "a rule is out of range";
	kd_for_each(settings, policy->compartments, policy->compartments_end)
		if (settings->response > KD_PANIC ||
		    !kd_rows_fit(settings->reach, KD_COUNT(policy, listed)) ||
		    !kd_rows_fit(settings->callable, KD_COUNT(policy, listed)) ||
		    !kd_rows_fit(settings->writers, KD_COUNT(policy, listed)) ||
		    settings->writers.count > KD_MAX_NAMED_WRITERS)
			return "a compartment's row is out of range";
	kd_for_each(trusted, policy->trusted, policy->trusted_end)
		if (trusted->name[KD_NAME_SIZE - 1])
			return "a name has no end";
	kd_for_each(cache, policy->caches, policy->caches_end)
		if (cache->name[KD_NAME_SIZE - 1])
			return "a name has no end";
	kd_for_each(permit, policy->permits, policy->permits_end)
		if (permit->memory > KD_MEMORY_PACKET ||
		    (permit->cache != KD_ANY_CACHE && permit->cache >= KD_COUNT(policy, caches)))
			return "a grant is out of range";
	kd_for_each(seal, policy->seals, policy->seals_end)
		if (seal->name[KD_NAME_SIZE - 1] || !is_core_data(seal->offset, seal->size) ||
		    !kd_rows_fit(seal->writers, KD_COUNT(policy, writers)))
			return "a seal is out of range";
	return KD_COUNT(policy, programs) ? kd_views_check(policy) : NULL;
}

static bool protect(const struct stored *store)
{
	return !store->data || kd_retag((ulong)store->data, store->size, KD_KEY_MONITOR);
}

/* This can reclaim, and so must not have the monitor's rights. */
static bool make_room(struct stored *store, ulong size)
{
	kd_set(store->policy.header, NULL);
	/* Only a compartment's key would come off by itself when a page is freed. */
	if (store->data && kd_keyed && !kd_retag((ulong)store->data, store->size, KD_KEY_HEAP))
		return false;
	vfree(store->data);
	kd_set(store->size, size);
	kd_set(store->data, vzalloc(size));
	return store->data && (!kd_keyed || !(kd_is_armed() || kd_software) || protect(store));
}

/* Needs the monitor's rights. */
static const char *parse(struct stored *store, const void *data, ulong size)
{
	struct kd_policy *table = memset(&store->policy, 0, sizeof(store->policy));
	const struct kd_policy_header *header;
	const char *problem;
	const u32 *count;
	const void *at;

	header = memcpy(store->data, data, size);
	count = header->counts;
	at = header + 1;
	if ((problem = kd_table_check(header, size, KD_POLICY_MAGIC, KD_POLICY_FORMAT)))
		return problem;
	if (memcmp(header->preamble.gatekeeper, KD_IDENTITY, sizeof(KD_IDENTITY)))
		return "it was made for another gatekeeper";
	KD_POLICY_ARRAYS(KD_TAKE_ARRAY)
	if (at != (void *)header + size)
		return "its counts do not fit its size";
	if (!(problem = check_rows(table)))
		table->header = header;
	return problem;
}

static const char *load(struct stored *store, const void *data, ulong size)
{
	const char *problem;
	u32 previous;

	if (size < sizeof(struct kd_policy_header) || size > KD_POLICY_BYTES)
		return "its size is out of range";
	if (!make_room(store, size))
		return "there is not enough memory";
	previous = kd_open(KD_RIGHTS_MONITOR);
	problem = parse(store, data, size);
	kofferdam_close(previous);
	return problem;
}

/* Check and store a policy for a later request. The policy in force does not change. */
int kofferdam_offer_policy(const void *data, ulong size)
{
	const char *problem = "the state is locked";

	mutex_lock(&kd_lock);
	if (!kd_locked)
		problem =
			load(&stored[kd_rules && kd_rules->policy == &stored->policy], data, size);
	mutex_unlock(&kd_lock);
	if (problem)
		_printk(KERN_ERR "the policy is refused: %s\n", problem);
	return problem ? -EINVAL : 0;
}

/* Key the stored policies. A revert unkeys them, with all of vmalloc's space. Needs kd_lock. */
bool kd_policies_key(void)
{
	return protect(&stored[0]) && protect(&stored[1]);
}

void kd_policies_exit(void)
{
	kd_for_each(store, stored, stored + ARRAY_SIZE(stored))
		vfree(store->data);
}

static bool is_named(const struct kd_policy *policy, const char *identity)
{
	return policy->header &&
	       !strncmp(policy->header->preamble.identity, identity, KD_IDENTITY_SIZE);
}

/* Needs kd_lock. */
struct kd_policy *kd_policy_named(const char *identity)
{
	if (kd_rules && is_named(kd_rules->policy, identity))
		return kd_rules->policy;
	kd_for_each(store, stored, stored + ARRAY_SIZE(stored))
		if (is_named(&store->policy, identity))
			return &store->policy;
	return NULL;
}

/* Needs kd_lock. */
bool kd_get_trusted(struct kd_name *trusted)
{
	if (!kd_rules || trusted->index >= KD_COUNT(kd_rules->policy, trusted))
		return false;
	memcpy(trusted->name, kd_rules->policy->trusted[trusted->index].name, KD_NAME_SIZE);
	return true;
}
