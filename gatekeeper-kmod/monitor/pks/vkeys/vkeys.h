/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A tenant is a compartment with no key of its own, in a bundle that has more of them than keys.
 * Wherever the monitor names a compartment by its key, a tenant has a number above the keys. The
 * files in this folder are built only for a bundle that has any.
 */
#pragma once

#include "pks/paging.h"

/* Gates read the first two. */
struct kd_tenant {
	u32 pkrs;
	/* Entries since the lender last looked, up to the most that fit. */
	u8 uses;
	u16 compartment;
};
_Static_assert(sizeof(struct kd_tenant) == KD_TENANT_SIZE, "gates disagree");
_Static_assert(offsetof(struct kd_tenant, uses) == KD_TENANT_USES, "gates disagree");

extern struct kd_tenant kofferdam_tenants[];

/* The tenant that a rights word names, or 0. */
static inline u32 kd_tenant_of(u32 rights)
{
	return KD_TENANTS && rights & KD_IS_TENANT ? rights >> KD_TENANT_SHIFT : 0;
}

/* Interrupts off, or it may be out of date. */
static inline u32 kd_pkrs_of(u32 rights)
{
	return kd_tenant_of(rights) ? READ_ONCE(kofferdam_tenants[kd_tenant_of(rights)].pkrs)
				    : rights;
}

static inline bool kd_is_tenant(u32 key)
{
	return KD_TENANTS && key >= KD_KEYS;
}

/* What a new mapping gets, for this key or tenant. Only a fault gives one a lent key. */
static inline u32 kd_mapped_key(u32 key)
{
	return KD_TENANTS && key >= KD_KEY_FIRST_LENT ? KD_KEY_PARKED : key;
}

#define for_each_lent_key(key) for (u32 key = KD_KEY_FIRST_LENT; key < KD_KEY_PARKED; key++)

/* regions.c */
int kd_regions_start(void);
void kd_regions_dissolve(void);
bool kd_regions_add(u32 key, ulong address);
bool kd_regions_are_full(u32 key);
void kd_regions_park(u32 keys);

/* owners.c */
int kd_holders_start(void);
void kd_holders_dissolve(void);
bool kd_holders_record(ulong start, ulong size, u32 tenant);
u32 kd_holder_of_frame(ulong frame);

/* The key in an entry; or if that is a lent one or the parking one, the tenant whose page it is. */
static inline u32 kd_holder_of(u64 entry)
{
	u32 key = kd_owners_key_of(entry);

	if (!KD_TENANTS || key < KD_KEY_FIRST_LENT)
		return key;
	return kd_holder_of_frame((entry & PTE_FRAME) >> PAGE_SHIFT) ?: key;
}

/* shared_keys.c */
void kd_tenants_init(void);
void kd_tenants_reset(void);
bool kd_tenant_gets_page(u32 tenant, ulong address, u32 key);
long kd_tenants_tend(void);
u32 kd_tenant_key(u32 tenant);
void kd_tenants_status(struct kd_status *status);
