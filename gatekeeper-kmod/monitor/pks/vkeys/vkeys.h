/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A tenant is a compartment with no key of its own, in a bundle that has more of them than keys.
 * Wherever the monitor names a compartment by its key, a tenant has a number above the keys. The
 * files in this folder are built only for a bundle that has any.
 */
#pragma once

#include "pks/paging.h"

/* Gates read the first two. */
struct kd_vkey {
	u32 pkrs;
	/* Entries since the lender last looked, up to the most that fit. */
	u8 uses;
	u16 compartment;
};
_Static_assert(sizeof(struct kd_vkey) == KD_VKEY_SIZE, "gates disagree");
_Static_assert(offsetof(struct kd_vkey, uses) == KD_VKEY_USES, "gates disagree");

extern struct kd_vkey kofferdam_vkeys[];

/* The tenant that a rights word names, or 0. */
static inline u32 kd_vkey_of(u32 rights)
{
	return KD_VKEYS && rights & KD_IS_VKEY ? rights >> KD_VKEY_SHIFT : 0;
}

/* Interrupts off, or it may be out of date. */
static inline u32 kd_pkrs_of(u32 rights)
{
	return kd_vkey_of(rights) ? READ_ONCE(kofferdam_vkeys[kd_vkey_of(rights)].pkrs) : rights;
}

static inline bool kd_is_vkey(u32 key)
{
	return KD_VKEYS && key >= KD_KEYS;
}

/* What a new mapping gets, for this key or tenant. Only a fault gives one a lent key. */
static inline u32 kd_mapped_key(u32 key)
{
	return KD_VKEYS && key >= KD_KEY_FIRST_SHARED ? KD_KEY_EVICTED : key;
}

#define for_each_shared_key(key) for (u32 key = KD_KEY_FIRST_SHARED; key < KD_KEY_EVICTED; key++)

/* regions.c */
int kd_regions_start(void);
void kd_regions_dissolve(void);
bool kd_regions_add(u32 key, ulong address);
bool kd_regions_are_full(u32 key);
void kd_regions_evict(u32 keys);

/* owners.c */
int kd_owners_start(void);
void kd_owners_dissolve(void);
bool kd_owners_record(ulong start, ulong size, u32 vkey);
u32 kd_owner_of_frame(ulong frame);

/* The key in an entry; or if that is a lent one or the parking one, the tenant whose page it is. */
static inline u32 kd_owner_of(u64 entry)
{
	u32 key = kd_owners_key_of(entry);

	if (!KD_VKEYS || key < KD_KEY_FIRST_SHARED)
		return key;
	return kd_owner_of_frame((entry & PTE_FRAME) >> PAGE_SHIFT) ?: key;
}

/* shared_keys.c */
void kd_vkeys_init(void);
void kd_vkeys_reset(void);
bool kd_vkey_gets_page(u32 vkey, ulong address, u32 key);
long kd_vkeys_work(void);
u32 kd_vkey_key(u32 vkey);
void kd_vkeys_status(struct kd_status *status);
