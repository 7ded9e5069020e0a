/* SPDX-License-Identifier: GPL-2.0 */
/* Judge what crosses the edge of a strict compartment. */
#pragma once

#include "pks/owner.h"
#include "pks/pages.h"
#include "pks/strict/level.h"
#include "report/violations.h"

/* addresses.c */
#define KD_MEMORY_NONE (KD_MEMORY_PACKET + 1)
struct kd_location {
	u32 memory;
	/* For an object: its slab cache. NULL for init_task, init_net and struct pages. */
	const union kmem_cache *cache;
	const char *name;
	ulong size;
	/* The offset in the object, the image or the per-CPU area; and the bytes left there. */
	ulong offset, room;
};
void kd_locate(struct kd_location *where, ulong address, const struct kd_activation *activation);
bool kd_locate_in_packet(struct kd_location *where, ulong address, const struct pt_regs *regs,
			 ulong top);
bool kd_is_frame_linkage(ulong address, const struct kd_activation *activation);
bool kd_is_per_cpu(ulong address, ulong start, ulong size);

/* audit_records.c */
int kd_strict_records_init(void);
void kd_strict_records_exit(void);
bool kd_strict_record(enum kd_seen kind, u32 subject, const struct kd_location *where, ulong size);

/* faults.c */
bool kd_strict_grants(const struct kd_sgt_routine *routine, u64 cur_domain,
		      const struct pt_regs *regs, ulong address, ulong size);
bool kd_strict_lets(struct kd_violation *violation, u64 cur_domain, bool *is_done);
bool kd_strict_vets(const struct kd_rules *rules, const struct kd_sgt_exit *exit,
		    const ulong *arguments, const struct kd_activation *activation);

static inline bool kd_is_cred_page(ulong address)
{
	return KD_SEALS_CREDS && kd_key_at(address) == KD_KEY_SEALED && !kd_is_table(address) &&
	       !kd_is_core_data(address);
}

/* Could kd_strict_admits() allow an access to memory with this owner? */
static inline bool kd_may_be_shared(u32 owner)
{
	return KD_STRICT && owner >= KD_KEY_FIRST_COMPARTMENT;
}

/* These are called whether or not the bundle has a strict compartment. */
#if KD_STRICT
bool kd_strict_admits(struct kd_violation *violation);
bool kd_get_strict_record(struct kd_observation *observation);
#else
static inline bool kd_strict_admits(struct kd_violation *violation __unused)
{
	return false;
}

static inline bool kd_get_strict_record(struct kd_observation *observation __unused)
{
	return false;
}
#endif
