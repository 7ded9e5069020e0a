// SPDX-License-Identifier: GPL-2.0
/*
 * What is called at each step of the monitor's life, and in which order. An optional feature joins
 * here. Calls on hot paths do not: they are direct, and the feature's header has a stub for each.
 */
#include "kernel/sleepers.h"
#include "pks/filter.h"
#include "pks/vkeys/vkeys.h"
#include "state/state.h"
#include "events/ring.h"
#include "heap/heap.h"
#include "heap/pools.h"
#include "heap/strict/private.h"
#include "report/doubtful.h"
#include "report/observe.h"
#include "pgtable/pgtable.h"
#include "pgtable/sealed_tables/seal.h"
#include "judge/judge.h"
#include "judge/strict/edge.h"
#include "guards/guards.h"
#include "rewrite/port_input.h"
#include "rules/rules.h"
#include "rules/tracing.h"
#include "strict/strict.h"
#include "creds/creds.h"
#include "views/views.h"
#include "trap/runaway.h"
#include "software/software.h"
#include "main/life_cycle.h"
#include "main/main.h"
#include "main/policy_store.h"

/* Without the feature, the entry is empty, and its function need not exist. */
#define PKS(function) (KD_PKS ? function : NULL)
#define STRICT(function) (KD_STRICT ? function : NULL)
#define VKEYS(function) (KD_VKEYS ? function : NULL)
#define VIEWS(function) (KD_VIEWS ? function : NULL)
#define CREDS(function) (KD_SEALS_CREDS ? function : NULL)
#define SEALED_TABLES(function) (KD_SEALS_TABLES ? function : NULL)

static int key_static_memory(void)
{
	if (!kd_pages_key_kernel()) {
		kd_modules_key();
		kd_pages_key_monitor();
	}
	return kd_key_failures || !kd_policies_key() ? -ENOMEM : 0;
}

/* Only PKS can keep the core from writing a cred. */
static int seal_creds(void)
{
	return KD_SEALS_CREDS && !kd_software ? kd_creds_start() : 0;
}

const struct kd_life_cycle kd_life_cycle = {
	.init = {
		VKEYS(kd_vkeys_init),
		kd_cpu_init,
		PKS(kd_guards_list_gdts),
		kd_pgtables_init,
		kd_pages_init,
		kd_events_init,
		kd_threads_init,
	},
	.allocate = {
		kd_sleepers_init,
		kd_doubtful_init,
		kd_runaway_init,
		kd_software_init,
		kd_heap_init,
		STRICT(kd_unkeyed_init),
		kd_offers_init,
		kd_pools_init,
	},
	.exit = {
		kd_events_exit,
		kd_observe_exit,
		STRICT(kd_strict_records_exit),
		kd_policies_exit,
		VIEWS(kd_profile_exit),
		STRICT(kd_stacks_exit),
	},
	.free = {
		kd_heap_exit,
		kd_offers_exit,
		kd_pools_exit,
		STRICT(kd_unkeyed_exit),
		kd_filter_exit,
		kd_software_exit,
		kd_runaway_exit,
		kd_doubtful_exit,
		kd_sleepers_exit,
	},

	.refuse_keys = {
		STRICT(kd_strict_refuses),
		PKS(kd_port_input_refuses),
	},
	.arm = { VKEYS(kd_vkeys_reset) },
	.start = {
		VKEYS(kd_owners_start),
		key_static_memory,
		kd_filter_key,
		kd_pools_start,
		kd_threads_start,
		kd_shrinker_start,
		kd_heap_start,
		SEALED_TABLES(kd_pgtables_await_allocations),
		kd_pgtables_start,
		kd_seals_follow,
		seal_creds,
		SEALED_TABLES(kd_pgtables_seal),
		STRICT(kd_strict_start),
	},
	.stop = {
		STRICT(kd_strict_stop),
		CREDS(kd_creds_stop),
		SEALED_TABLES(kd_pgtables_unseal),
		kd_pgtables_stop,
		kd_heap_stop,
		kd_shrinker_stop,
		kd_threads_stop,
	},
	.dissolve = {
		kd_retag_nothing,
		CREDS(kd_creds_dissolve),
		VKEYS(kd_owners_dissolve),
		kd_threads_quiet,
		kd_pgtable_pool_dissolve,
		STRICT(kd_unkeyed_dissolve),
		kd_heap_dissolve,
	},

	.start_counting = {
		kd_observe_init,
		STRICT(kd_strict_records_init),
		STRICT(kd_observe_open),
	},
	.prepare_rules = { VIEWS(kd_views_prepare) },
	.review = { STRICT(kd_tracers_review) },
	.settle = { VIEWS(kd_views_settle) },
	.after_request = { CREDS(kd_creds_seal) },

	.module_coming = { STRICT(kd_tracers_notice_module) },
	.module_admitted = { STRICT(kd_strict_follow) },

	.work[KD_REFILL_THREAD] = {
		STRICT(kd_stacks_work),
		kd_pgtable_pool_work,
		kd_unkeyed_tables_key,
		kd_pools_work,
		CREDS(kd_creds_work),
	},
	.work[KD_PATCH_THREAD] = {
		kd_unkeyed_tables_walk,
		CREDS(kd_count_sites_rewrite),
	},
	.work[KD_KEY_THREAD] = { VKEYS(kd_vkeys_work) },
	.pools = {
		{ CREDS(kd_cred_pool_spare), CREDS(kd_cred_pool_shrink) },
		{ kd_pools_spare, kd_pools_shrink },
		{ kd_pgtable_pool_spare, kd_pgtable_pool_shrink },
		{ STRICT(kd_stacks_spare), STRICT(kd_stacks_shrink) },
	},

	.status = {
		kd_violations_status,
		kd_events_status,
		kd_doubtful_status,
		kd_opened_status,
		kd_software_status,
	},
	.key_status = {
		STRICT(kd_strict_status),
		VKEYS(kd_vkeys_status),
	},
	.rule_status = {
		kd_rules_status,
		VIEWS(kd_views_status),
	},
	.patch_status = {
		kd_attached_status,
		VIEWS(kd_returns_status),
	},
	.stuck_hooks = {
		kd_stuck_sites,
		VIEWS(kd_views_stuck),
	},
};
