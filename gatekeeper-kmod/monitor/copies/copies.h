/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Put a module's checked copy in use, and take it out. Unless it says otherwise, each function
 * needs kd_lock and kd_lock_code().
 */
#pragma once

#include "state/copies.h"
#include "text/patches.h"

/* An anchor's addresses. The copy module's .bss has one each, then the redirects' old bytes. */
struct kd_anchor_state {
	/* What the copy's fields hold, and what they are to hold. */
	ulong linked, wanted;
};

static inline struct kd_anchor_state *kd_anchor_states(const struct kd_copy_descriptor *copy)
{
	return (void *)copy->state;
}

/* link.c */
bool kd_copy_locate(const struct kd_loaded *loaded, char *refusal);
void kd_copy_write_links(const struct kd_sgt_module *row);
/* Takes the locks for code itself. */
void kd_copies_follow_gates(void);

/* redirect.c */
bool kd_copy_fits(const struct kd_sgt_module *row, const struct kd_loaded *loaded, char *refusal);
void kd_redirects_write(const struct kd_sgt_module *row);
void kd_redirects_restore(const struct kd_sgt_module *row);
void kd_redirects_status(const struct kd_sgt_module *row, struct kd_status *status);
/* Any context. */
bool kd_hides_probe(ulong address);
/* These need only kd_lock. */
void kd_redirects_restore_init(const struct kd_sgt_module *row);
void kd_copy_release(const struct kd_sgt_module *row);
int kd_copies_start(const struct kd_sites *hooks, u32 milliseconds, char *refusal);
int kd_copies_stop(const struct kd_sites *hooks);

/* gates.c */
void kd_entry_gates_bypass(const struct kd_sgt_module *row);
void kd_entry_gates_restore(const struct kd_sgt_module *row);
void kd_entry_gates_status(const struct kd_sgt_module *row, struct kd_status *status);

/* targets.c */
u32 kd_helper_at(ulong address);
bool kd_target_is_allowed(const struct kd_sgt_module *row, ulong target);
void kd_target_allow(const struct kd_sgt_module *row, ulong target);
void kd_targets_forget(void);
