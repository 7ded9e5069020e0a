/* SPDX-License-Identifier: GPL-2.0 */
/* What the kernel's hot stores call if they have a compartment's rights; see hot_stores.c. */
#include "x86/patched_store.h"

	.text
	patched_store kd_hot_store, kd_make_hot_store
