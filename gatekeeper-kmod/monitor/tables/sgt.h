/* SPDX-License-Identifier: GPL-2.0 */
/* The switch gate table as the monitor reads it. rewriter/tables/sgt.py writes these layouts. */
#pragma once

#include "abi.h"
#include "kernel.h"

/* Of the SGT and of a policy. The counts of their arrays follow, and then the arrays. */
struct kd_table_header {
	u32 magic, format, size;
	/* Of all that follows it. */
	u32 crc;
};

/* Some rows of an array. */
struct kd_rows {
	u32 first, count;
};

struct kd_build_id {
	u8 size, bytes[31];
};

/* A place in a module is an offset in its text, or with this bit in its init text. */
#define KD_IN_INIT (1u << 31)
#define KD_NO_SITE 0xffff

struct kd_sgt_compartment {
	char name[KD_NAME_SIZE];
	/*
	 * These differ at the strict level, where the core may not write what has the first. Each
	 * after `open_key` is for a circle: the other compartments that share some of its memory.
	 */
	u32 key, open_key, last_key;
	/* `opened` has the bits that circles take out of its rights. */
	u32 rights, opened, strict_index;
};

/* Each byte of a fingerprint is a step, above a count. */
#define KD_COUNT_BITS 5

enum kd_step {
	KD_STEP_FIXED,
	KD_STEP_LOOSE,
	/* A distance, which counts as its target's offset from _stext. */
	KD_STEP_ANCHORED,
	/* The end of a function, and its checksum; or with a count, the end of all. */
	KD_STEP_CHECK,
	/* The distance of a call inside the module. */
	KD_STEP_CALLED,
	/* Nops in front of a function, or its call thunk. */
	KD_STEP_PADDING,
};

/* A module as it is when rewritten, or when attached. */
struct kd_sgt_form {
	struct kd_rows gates;
	u32 gates_size;
	/* In the pool. */
	u32 fingerprint, init_fingerprint;
};

/* Bytes of static data that no other module has a pointer to. */
struct kd_sgt_closed {
	u32 offset, size;
};

/* A data section of a module. It is found by the name of a variable at this offset in it. */
struct kd_sgt_data {
	u32 anchor, anchor_offset;
	struct kd_rows closed;
};

struct kd_sgt_module {
	char name[KD_NAME_SIZE];
	u8 digest[KD_DIGEST_SIZE];
	struct kd_build_id build_id;
	u32 compartment;
	struct kd_sgt_form rewritten, attached;
	struct kd_rows exits, entries, calls, named_grants, routines;
	struct kd_sgt_data data[KD_DATA_SECTIONS];
	u32 ungated_calls;
	/* Built-in code is only ever attached. Its places and its grants count from _stext. */
	u16 is_built_in;
	bool uses_inodes;
	/* Its imports give it pointers to page-table entries. */
	bool sets_entries;
};

/* From this offset in the module's gates to the next gate's, the code is of this kind. */
struct kd_sgt_gate {
	u32 offset, kind;
	/* An entry is numbered within its module. */
	union {
		u32 exit, entry;
	};
};

/* Bytes of vmlinux, from _stext, that every compartment may write. */
struct kd_sgt_grant {
	u32 offset, size;
};

/* Names are offsets in the pool. */
struct kd_sgt_exit {
	u32 name;
	u16 is_indirect;
	/* The callee's. */
	u16 key;
	/* The distances to the callee in an attached module's gates, or 0. */
	u32 fields[2];
	u16 module;
	/* The rest is for an allocator, which has a `way`. First its number among them. */
	u16 allocator;
	bool has_slots, size_is_narrow;
	/* See allocators.py. */
	u8 way, size, flags, subject, node, nodes;
	/* If strict: a bit for each pointer to vet, and where the gate has the core's rights. */
	u8 pointers;
	/* The lifter has proved that no pointer to what it allocates leaves the compartment. */
	bool never_escapes;
	union {
		u32 departed;
		/* For built-in code, the callee's place. */
		u32 callee;
	};
};

/* In the order of their places. `site` is the ftrace site's offset in the function. */
struct kd_sgt_entry {
	u32 name, place;
	u16 site, slots;
};

/* An instruction of the stock module, which attaching sends to a gate. */
struct kd_sgt_call {
	u32 place, gate, exit;
	u8 opcode_size;
	/* It is there only if the loader has chosen its alternative. */
	u8 optional;
	u8 opcode[2];
};

/* Bytes of an exported variable that an attached module may write. */
struct kd_sgt_named_grant {
	u32 name, offset, size;
};

/* A function of a strict module, in the order of their places. What it allocates has its tag. */
struct kd_sgt_routine {
	u32 name, place, size;
	/* And this key, unless that is the private one and the policy shares it. */
	u16 tag, key;
	/* Where its stubs begin in the module's moved code. */
	u32 moved;
};

struct kd_sgt {
	const struct kd_sgt_compartment *compartments, *compartments_end;
	const struct kd_sgt_module *modules, *modules_end;
	const struct kd_sgt_gate *gates, *gates_end;
	const struct kd_sgt_grant *grants, *grants_end;
	const struct kd_sgt_exit *exits, *exits_end;
	const struct kd_sgt_entry *entries, *entries_end;
	const struct kd_sgt_call *calls, *calls_end;
	const struct kd_sgt_named_grant *named_grants, *named_grants_end;
	const struct kd_sgt_routine *routines, *routines_end;
	/* Those of vmlinux count from _stext, and those of a module from their section. */
	const struct kd_sgt_closed *core_closed, *core_closed_end, *closed, *closed_end;
	const char *pool, *pool_end;
};

extern struct kd_sgt kd_sgt;

/* Give a table's array its place at `at`, and move `at` and `count` on. */
#define kd_take_array(table, array, at, count) \
	((table).array = (at), (at) = (table).array##_end = (table).array + *(count)++)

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
