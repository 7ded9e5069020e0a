/* SPDX-License-Identifier: GPL-2.0 */
/* Emulate a store on behalf of the code that would have made it. Any context. */
#pragma once

#include "kernel.h"

/* `form` is a KD_STORE_* with its KD_FORM_*. The store updates `value`, `ax` and `flags`. */
struct kd_store {
	ulong address, form, value, ax, flags;
};

/* A store decoded from an instruction that has faulted. */
struct kd_faulted {
	struct kd_store store;
	/* The register that gets the old value, if any. */
	ulong *receiver;
	u32 length;
};

static inline ulong kd_store_size(const struct kd_store *store)
{
	return 1 << store->form / KD_FORM_SIZE % 4;
}

/* stores.c */
void kd_store_run(struct kd_store *store);

/* stores_decode.c. kd_store_decode() needs readable code. */
ulong *kd_register_at(struct pt_regs *regs, u32 number);
bool kd_store_decode(struct pt_regs *regs, struct kd_faulted *faulted);
ulong kd_vector_store_locate(struct pt_regs *regs, u64 (*opmask)(u32 number, bool is_wide),
			     ulong *address);
void kd_store_retire(struct pt_regs *regs, const struct kd_faulted *faulted);
