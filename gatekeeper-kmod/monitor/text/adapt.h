/* SPDX-License-Identifier: GPL-2.0 */
/* Code that would fail under the code key as it is, and is adapted while keys are on. */
#pragma once

#include "kernel.h"

/* realmode.c */
u64 *kd_realmode_root(void);
void kd_realmode_hide(bool on);

/* verw.c */
void kd_verw_in_entry_text(bool on);
void kd_verw_in_module(const union module *module, bool on);
void kd_verw_in_modules(bool on);

/* trampolines.c */
void kd_trampoline_adapt(const union ftrace_ops *ops, bool on);
void kd_trampolines_adapt(bool on);
