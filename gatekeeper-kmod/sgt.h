/* SPDX-License-Identifier: GPL-2.0 */
/* The switch gate table as the monitor reads it. encode.py writes these layouts. */
#pragma once

#include "kernel.h"
#include "abi.h"

/* The four arrays follow the header, in the order of their counts. */
struct kd_sgt_header {
	u32 magic, format, size;
	/* Of all that follows it. */
	u32 crc;
	u32 compartments, modules, gates, grants;
};

struct kd_sgt_compartment {
	char name[KD_NAME_SIZE];
	u32 key, rights;
};

struct kd_sgt_module {
	char name[KD_NAME_SIZE];
	u8 digest[KD_DIGEST_SIZE];
	u32 compartment, first_gate, gates, gates_size;
};

/* From this offset in the module's gate section to the next gate's, the code is of this kind. */
struct kd_sgt_gate {
	u32 offset, kind;
};

/* Bytes of vmlinux, from _stext, that every compartment may write. */
struct kd_sgt_grant {
	u32 offset, size;
};

struct kd_sgt {
	const struct kd_sgt_compartment *compartments, *compartments_end;
	const struct kd_sgt_module *modules, *modules_end;
	const struct kd_sgt_gate *gates, *gates_end;
	const struct kd_sgt_grant *grants, *grants_end;
};

extern struct kd_sgt kd_sgt;

static inline const struct kd_sgt_compartment *kd_compartment_of(const struct kd_sgt_module *module)
{
	return &kd_sgt.compartments[module->compartment];
}

const char *kd_sgt_load(const void *data, ulong size);
const struct kd_sgt_module *kd_sgt_find(const char *name);
const char *kd_rights_name(u32 rights);
const char *kd_key_name(u32 key);
