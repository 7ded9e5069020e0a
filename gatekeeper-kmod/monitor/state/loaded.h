/* SPDX-License-Identifier: GPL-2.0 */
/* The isolated modules that are in memory. */
#pragma once

#include "tables/sgt.h"

struct kd_span {
	ulong start, size;
};

/* Variables: others' that a module writes by name; if strict, all it imports, and its own. */
enum {
	KD_SPANS_GRANTED,
	KD_SPANS_IMPORTED,
	KD_SPANS_PRIVATE,
	KD_SPAN_KINDS,
};

/* What the rewriter adds to a module, and the loader relocates. */
struct kd_descriptor {
	u8 digest[KD_DIGEST_SIZE];
	ulong gates;
	struct kd_span moved;
	ulong counts[KD_SPAN_KINDS];
	struct kd_span spans[];
};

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
	/* Where each of the SGT's data sections starts, or 0. */
	ulong data[KD_DATA_SECTIONS];
};

extern struct kd_loaded kd_all_loaded[];

static inline struct kd_loaded *kd_loaded(const struct kd_sgt_module *row)
{
	return &kd_all_loaded[row - kd_sgt.modules];
}

#define kd_span_at(module, base, size)                           \
	((struct kd_span){ *(ulong *)((module)->bytes + (base)), \
			   *(u32 *)((module)->bytes + (size)) })
#define kd_text_of(module) kd_span_at(module, KD_MODULE_TEXT_BASE, KD_MODULE_TEXT_SIZE)
#define kd_init_text_of(module) \
	kd_span_at(module, KD_MODULE_INIT_TEXT_BASE, KD_MODULE_INIT_TEXT_SIZE)

static inline bool kd_in_span(const struct kd_span *span, ulong address)
{
	ulong size = load_acquire(span->size);

	return address - READ_ONCE(span->start) < size;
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
const struct kd_sgt_module *kd_module_at(ulong address);
const union module *kd_module_of(ulong address);
const union module *kd_find_live(const char *name);
const struct kd_sgt_gate *kd_gate_at(const struct kd_sgt_module *module, ulong address);
bool kd_is_entry(const struct kd_sgt_module *module, ulong address);
bool kd_has_moved_code(ulong address);
bool kd_is_moved_code(ulong address);
bool kd_in_monitor(ulong address);
bool kd_is_named_writer(u32 rights, u32 key);
bool kd_is_granted(u32 rights, ulong address, u32 key);
bool kd_get_module(struct kd_module *module);

/* text/fingerprint.c */
bool kd_has_build_id(const union module *module, const struct kd_build_id *wanted);
bool kd_code_differs(const union module *module, const struct kd_sgt_form *form, bool with_init,
		     char *refusal);

/* rules/attach.c */
int kd_attach(const struct kd_sgt_module *row, const union module *module, bool has_run,
	      u32 milliseconds, char *refusal);
int kd_detach_all(void);
u32 kd_ungated_calls(const struct kd_sgt_module *row);
void kd_attached_status(struct kd_status *status);
bool kd_attached_within(ulong start, ulong end);
bool kd_attached_may_write(const struct kd_sgt_module *row, ulong address);
const struct kd_sgt_module *kd_gates_before(ulong address);
bool kd_is_attached_gate(ulong address);
