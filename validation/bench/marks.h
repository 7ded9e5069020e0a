/* SPDX-License-Identifier: GPL-2.0-or-later OR MIT */
/* Long nops that no compiler makes. measure.c runs them, and counter.c watches for them. */
#pragma once

#define MARK_BEGIN 0x0f, 0x1f, 0x80, 0x28, 0x6b, 0x64, 0x6d
#define MARK_END 0x0f, 0x1f, 0x80, 0x29, 0x6b, 0x64, 0x6d
