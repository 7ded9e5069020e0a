/* SPDX-License-Identifier: GPL-2.0 */
/* Change code that may be running: apply the plan, and rewrite what no plan could know. */
#pragma once

#include "text/patches.h"

/* sites.c */
int kd_sites_patch(const struct kd_sites *sites, u32 milliseconds, char *refusal);
int kd_sites_restore(const struct kd_sites *sites);
void kd_lock_code(void);
void kd_unlock_code(void);
int kd_patch_stopped(int (*patch)(void *), void *data);

/* scan.c */
enum kd_area kd_area_of(const u8 *address);
bool kd_is_guarded(const u8 *sequence, u32 size, const u8 *end);
bool kd_get_sequence(struct kd_sequence *sequence);

/* rewrite.c. kd_rewrite_obstacle() needs text_mutex, and readable code. */
enum kd_reason kd_rewrite_obstacle(const u8 *sequence, u32 size);

/* These take the locks and the rights that they need. */
void kd_rewrite_with(void (*function)(void));
void kd_rewrite_all(void);
void kd_rewrite_new_code(const u8 *start, ulong size, bool may_fault);
void kd_rewrite_static_call(const u8 *site);
void kd_rewrite_forget(ulong start, ulong size);

/* reach.c */
const u8 *kd_reached_instruction(const u8 *address);
void kd_visit_reached(const union module *module, const u8 *start, const u8 *end,
		      bool (*matters)(const u8 *start, const u8 *end),
		      void (*visit)(const u8 *instruction));
bool kd_is_named_data(const u8 *address);
