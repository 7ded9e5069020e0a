/* SPDX-License-Identifier: GPL-2.0 */
/*
 * In a bundle with more compartments than hardware keys, some have a virtual key: a number from
 * KD_KEYS up, which the monitor uses wherever it names a compartment by its key. The files in this
 * folder are built only for such a bundle.
 */
#pragma once

#include "pks/paging.h"

/* Gates use `pkrs` and `uses`. */
struct kd_vkey {
	u32 pkrs;
	/* Entries into the compartment since the key thread's period began. Saturates. */
	u8 uses;
	u16 compartment;
};
_Static_assert(sizeof(struct kd_vkey) == KD_VKEY_SIZE, "gates disagree");
_Static_assert(offsetof(struct kd_vkey, uses) == KD_VKEY_USES, "gates disagree");

extern struct kd_vkey kofferdam_vkeys[];

/* The virtual key that these rights name, or 0. */
static inline u32 kd_vkey_of(u32 rights)
{
	return KD_VKEYS && rights & KD_IS_VKEY ? rights >> KD_VKEY_SHIFT : 0;
}

/* The PKRS value for these rights. With interrupts on, the result may be out of date. */
static inline u32 kd_pkrs_of(u32 rights)
{
	return kd_vkey_of(rights) ? READ_ONCE(kofferdam_vkeys[kd_vkey_of(rights)].pkrs) : rights;
}

static inline bool kd_is_vkey(u32 key)
{
	return KD_VKEYS && key >= KD_KEYS;
}

/* The hardware key of a new mapping, for a key or virtual key. Only a fault sets a shared key. */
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

/* The key in an entry; or for a shared key or KD_KEY_EVICTED, the page's virtual key. */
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
