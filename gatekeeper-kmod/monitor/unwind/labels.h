/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Addresses in the assembly of higher layers, by which frames and ftrace sites are recognised.
 * Only the addresses are compared; layers.toml lists who does that.
 */
#pragma once

#include "kernel.h"

extern char kd_from_site[], kd_from_ftrace[], kd_wrapper_end[];
/* The return addresses of a function called under KD_CALL_WRAP, and under KD_CALL_ENTER. */
extern char kd_wrapped_return[], kd_entered_return[];
/* Where a variadic call returns first. Its arguments, then one of those addresses, lie above. */
extern char kd_wide_return[];
/* Where a strict module's checked store returns to, and where a function in a view begins. */
extern char kd_store_return[], kd_view_from_site[];

static inline bool kd_is_store_return(ulong address)
{
	return KD_STRICT && address == (ulong)kd_store_return;
}

static inline bool kd_is_view_hook(ulong address)
{
	return KD_VIEWS && address == (ulong)kd_view_from_site;
}
