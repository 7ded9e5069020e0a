/* SPDX-License-Identifier: GPL-2.0 */
/* The isolated modules that are in memory. */
#pragma once

#include "kernel/modules.h"
#include "tables/sgt.h"

static inline const struct kd_span *kd_first_span(const struct kd_descriptor *descriptor, u32 kind)
{
	const struct kd_span *span = descriptor->spans;

	while (kind)
		span += descriptor->counts[--kind];
	return span;
}

#define kd_for_each_span(span, descriptor, kind) \
	kd_for_each(span, kd_first_span(descriptor, kind), kd_first_span(descriptor, (kind) + 1))

/* One for each module of the SGT. */
struct kd_loaded {
	/* KD_ABSENT, KD_REWRITTEN or KD_ATTACHED */
	u32 presence;
	/* For built-in code, the gatekeeper. */
	const union module *module;
	const struct kd_sgt_form *form;
	const struct kd_descriptor *descriptor;
	struct kd_span text, init_text, gates, moved;
	/* The checked copy that the module is redirected to, if any, and that copy's text. */
	const struct kd_copy_descriptor *copy_descriptor;
	struct kd_span copy;
	/* Where each of the SGT's data sections starts, or 0. */
	ulong data[KD_DATA_SECTIONS];
};

extern struct kd_loaded kd_all_loaded[];
/* For each named grant of an attached module, where its variable is. */
extern ulong kd_granted[];
/* A gate whose byte is set asks the monitor before each call. */
extern u8 kofferdam_watched[];

/* Where the gatekeeper has a module's gates, for when it is attached. */
static inline ulong kd_gates_of(const struct kd_sgt_module *row)
{
	extern u8 *const kd_attached_gates[];

	return (ulong)kd_attached_gates[row - kd_sgt.modules];
}

static inline struct kd_loaded *kd_loaded(const struct kd_sgt_module *row)
{
	return &kd_all_loaded[row - kd_sgt.modules];
}

/* Of one of the SGT's places; 0 if it is in init code that has gone. */
static inline ulong kd_address_of(const struct kd_loaded *loaded, u32 place)
{
	const struct kd_span *span = place & KD_IN_INIT ? &loaded->init_text : &loaded->text;

	return (place & ~KD_IN_INIT) < span->size ? span->start + (place & ~KD_IN_INIT) : 0;
}

/* loaded.c */
void kd_loaded_set(const struct kd_sgt_module *row, const struct kd_loaded *new);
void kd_loaded_clear(const struct kd_sgt_module *row);
void kd_loaded_clear_copy(const struct kd_sgt_module *row);
const struct kd_sgt_module *kd_module_at(ulong address);
const struct kd_sgt_gate *kd_gate_at(const struct kd_sgt_module *module, ulong address);
bool kd_is_attached_gate(ulong address);
bool kd_is_entry(const struct kd_sgt_module *module, ulong address);
bool kd_has_moved_code(ulong address);
bool kd_is_moved_code(ulong address);
