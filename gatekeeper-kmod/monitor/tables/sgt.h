/* SPDX-License-Identifier: GPL-2.0 */
/* The switch gate table. layouts.h is generated from rewriter/layouts/, which explains each row. */
#pragma once

#include "layouts.h"

/* For KD_SGT_ARRAYS and KD_POLICY_ARRAYS: declare an array's two ends. */
#define KD_ARRAY_ENDS(row, array) const row *array, *array##_end;
/* Likewise: give `table` its array at `at`, and move `at` and `count` on. */
#define KD_TAKE_ARRAY(row, array) \
	table->array = at, at = table->array##_end = table->array + *count++;

struct kd_sgt {
	KD_SGT_ARRAYS(KD_ARRAY_ENDS)
	const char *pool, *pool_end;
};

extern struct kd_sgt kd_sgt;

#define kd_for_each_row(row, array, rows) \
	kd_for_each(row, (array) + (rows).first, (array) + (rows).first + (rows).count)

static inline bool kd_rows_fit(struct kd_rows rows, ulong total)
{
	return (ulong)rows.first + rows.count <= total;
}

static inline const struct kd_sgt_compartment *kd_compartment_of(const struct kd_sgt_module *module)
{
	return &kd_sgt.compartments[module->compartment];
}

/* Does the module run its checked copy even where there are keys? It never takes its rights. */
static inline bool kd_is_always_checked(const struct kd_sgt_module *module)
{
	return KD_SOFTWARE_COMPARTMENTS && kd_compartment_of(module)->uses_software;
}

static inline bool kd_owns(const struct kd_sgt_compartment *compartment, u32 key)
{
	return compartment->key <= key && key <= compartment->last_key;
}

#define kd_for_each_key(each, compartment) \
	for (u32 each = (compartment)->key; each <= (compartment)->last_key; each++)

/* Where compartments are numbered, the core comes after the last. */
static inline u32 kd_core_number(void)
{
	return kd_sgt.compartments_end - kd_sgt.compartments;
}

const char *kd_table_check(const void *data, ulong size, u32 magic, u32 format);
const char *kd_sgt_load(const void *data, ulong size);
const struct kd_sgt_module *kd_sgt_find(const char *name);
const char *kd_compartment_name(u32 number);
