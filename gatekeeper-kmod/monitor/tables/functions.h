/* SPDX-License-Identifier: GPL-2.0 */
/* Where each function of vmlinux starts. */
#pragma once

#include "kernel.h"

/* For each bucket of the kernel's text, its first row; each row is a function's offset in it. */
extern const u32 kd_function_buckets[];
extern const u16 kd_functions[];

/* The function that holds an address in the kernel's text. */
static inline u32 kd_function_at(ulong address)
{
	ulong offset = address - (ulong)_stext;
	const u32 *bucket = &kd_function_buckets[offset >> KD_BUCKET_SHIFT];
	u32 row = bucket[0];

	while (row < bucket[1] &&
	       (kd_functions[row] & ~KD_FUNCTION_IS_HELPER) <= offset % (1 << KD_BUCKET_SHIFT))
		row++;
	return row - 1;
}
