/* SPDX-License-Identifier: GPL-2.0 */
/* The copy modules that are in memory. Each holds one module's functions, with software checks. */
#pragma once

#include "x86/insn.h"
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
	/* Where the text of the module is that was last redirected to it. */
	ulong original;
};

extern struct kd_copy kd_copies[];
/* Modules may be redirected to their copies, or tasks may linger in those. */
extern bool kd_has_copies;
/* Software checks are on, or were when protection went to gates-only. */
extern bool kd_copies_all;

static inline struct kd_copy *kd_copy_of(const struct kd_sgt_module *row)
{
	return &kd_copies[row - kd_sgt.modules];
}

/* Is the module to be redirected to its copy, rather than have gates? */
static inline bool kd_wants_copy(const struct kd_sgt_module *row)
{
	return kd_copies_all || kd_is_always_checked(row);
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

static inline u32 kd_redirect_size(const struct kd_copy_pair *redirect)
{
	return redirect->copy & KD_BY_BREAKPOINT ? 1 : BRANCH_SIZE;
}

/* The copy that a module has been redirected to, or NULL. Needs kd_lock, or interrupts off. */
static inline const struct kd_copy_descriptor *kd_copy_in_use(const struct kd_sgt_module *row)
{
	return load_acquire(kd_loaded(row)->copy_descriptor);
}

/* These run in any context. */
ulong kd_copy_origin(ulong address);
ulong kd_original_function(ulong address);
bool kd_is_in_held_copy(ulong address);
const struct kd_copy_pair *kd_redirect_before(const struct kd_copy_descriptor *copy,
					      const struct kd_loaded *loaded, ulong address);
ulong kd_redirect_within(const struct kd_loaded *loaded, ulong start, ulong end);
bool kd_is_in_old_code(const struct kd_copy_descriptor *copy, const struct kd_loaded *loaded,
		       ulong address);
const struct kd_sgt_module *kd_copied_by(const union module *module);
