/* SPDX-License-Identifier: GPL-2.0 */
/* The kernel's modules, and where their text is. */
#pragma once

#include "layouts.h"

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

static inline bool kd_in_monitor(ulong address)
{
	struct kd_span text = kd_text_of(&__this_module);

	return kd_in_span(&text, address);
}

const union module *kd_module_of(ulong address);
const union module *kd_find_live(const char *name);
ulong kd_find_export(const char *name);
bool kd_is_others_livepatch(const union module *module);
