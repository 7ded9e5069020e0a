/* SPDX-License-Identifier: GPL-2.0 */
/* The copy modules that are in memory. Each holds one module's functions, with software checks. */
#pragma once

#include "state/loaded.h"

/* A row of anchors for the attached module comes before that for the rewritten one. */
#define KD_FORMS 2

/* One for each module of the SGT. Needs kd_lock. */
struct kd_copy {
	union module *module;
	const struct kd_copy_descriptor *descriptor;
	/* Its fields have been linked before, if only to a module that has gone since. */
	bool is_linked;
	/* The gatekeeper holds a reference to it, because tasks may be running it. */
	bool is_held;
};

extern struct kd_copy kd_copies[];
/* Some module has been redirected to its copy. */
extern bool kd_has_copies;

static inline struct kd_copy *kd_copy_of(const struct kd_sgt_module *row)
{
	return &kd_copies[row - kd_sgt.modules];
}

static inline const struct kd_anchor *kd_anchors(const struct kd_copy_descriptor *copy)
{
	return (const void *)(copy + 1);
}

static inline const struct kd_link *kd_links(const struct kd_copy_descriptor *copy)
{
	return (const void *)(kd_anchors(copy) + KD_FORMS * copy->anchors);
}

static inline const struct kd_copy_pair *kd_redirects(const struct kd_copy_descriptor *copy)
{
	return (const void *)(kd_links(copy) + copy->links);
}

static inline const struct kd_copy_pair *kd_origins(const struct kd_copy_descriptor *copy)
{
	return kd_redirects(copy) + copy->redirects;
}

static inline const char *kd_anchor_names(const struct kd_copy_descriptor *copy)
{
	return (const void *)(kd_origins(copy) + copy->origins);
}

/* The copy that a module has been redirected to, or NULL. Needs kd_lock, or interrupts off. */
static inline const struct kd_copy_descriptor *kd_copy_in_use(const struct kd_sgt_module *row)
{
	return load_acquire(kd_loaded(row)->copy_descriptor);
}

/* These run in any context. */
ulong kd_copy_origin(ulong address);
ulong kd_start_if_copy(ulong address);
bool kd_is_in_old_code(const struct kd_copy_descriptor *copy, const struct kd_loaded *loaded,
		       ulong address);
/* Needs kd_lock. */
const struct kd_sgt_module *kd_copied_by(const union module *module);
bool kd_is_in_held_copy(ulong address);
