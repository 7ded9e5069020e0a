/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Changes to code, and the code that they lead to. Unless it says otherwise, each function needs
 * text_mutex, and the monitor's rights if keys are on.
 */
#pragma once

#include "abi.h"
#include "kernel.h"
#include "x86/recode.h"

/* Flags beside the plan's KD_WHEN_*: a call redirected to the monitor; a run-time rewrite. */
#define KD_PATCH_CALL 0x10
#define KD_PATCH_REWRITE 0x20
/* The patch is in the kernel's read-only data. */
#define KD_PATCH_DATA 0x40
/* A hook that checked copies need. It stays when the keys go off. */
#define KD_PATCH_FOR_COPIES 0x80

struct kd_patch {
	u8 *site;
	/* A slot that the new bytes lead to, or NULL. */
	u8 *slot;
	u8 size, flags;
	bool written;
	/* So far only the first byte has been written, with an int3. */
	bool is_trap;
	u8 old[KD_PATCH_SIZE], new[KD_PATCH_SIZE];
};

/* A call in vmlinux that is sent to the monitor. */
struct kd_site {
	u8 *call;
	const u8 *original, *replacement;
};

/* Calls that are hooked and restored together. */
struct kd_sites {
	const struct kd_site *first, *end;
	/* PKS goes on and off with them, and so do the planned patches, which keep it safe. */
	bool is_for_pks;
	/* KD_PATCH_FOR_COPIES, or 0. */
	u8 flags;
};

/* patches.c */
void kd_patch_init(struct kd_patch *patch, u8 *site, u32 size, u32 flags);
bool kd_patch_aim(struct kd_patch *patch, u32 field, const void *target);
bool kd_patch_veneer(struct kd_patch *patch, u32 field, const void *target);
bool kd_patch_add(const struct kd_patch *patch);
const u8 *kd_past_thunk(const u8 *target);
bool kd_patches_within(const u8 *start, const u8 *end, u32 having, u32 lacking);
bool kd_patches_led_to(const u8 *start, const u8 *end, const u8 *target);
bool kd_patches_surround(ulong address);
bool kd_patches_pending(void);
void kd_patches_write(void);
void kd_patches_write_branch(const u8 *site);
bool kd_patches_write_traps(void);
void kd_patches_replace_traps(void);
u8 *kd_patches_slot_of_trap(ulong address);
void kd_patches_drop_pending(void);
void kd_patches_collect(void);
void kd_patches_set_field(s32 *field, s32 value);
void kd_patches_forget(const u8 *start, const u8 *end);
void kd_patches_undo(const u8 *start, const u8 *end);
void kd_patches_restore(u32 flags);
void kd_patches_status(struct kd_status *status);
void kd_patches_for_handover(bool on);

/* planned.c */
bool kd_planned_prepare(const struct kd_sites *sites);
enum kd_reason kd_planned_excuse(ulong address);
ulong kd_origin(ulong address);

/* slots.c */
extern u32 kd_slots_used;
u8 *kd_slot_next(const u8 *after);
void kd_slot_take(u8 *slot, const struct kd_slot *content, const u8 *site, u32 size, bool called);
void kd_slot_retire(const u8 *slot);
void kd_slots_reclaim(void);
ulong kd_slot_origin(ulong address);
const u8 *kd_orc_boundary(const u8 *address);
