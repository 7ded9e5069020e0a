/* SPDX-License-Identifier: GPL-2.0 */
/* Changing rights from C. The runtime kpatch imports the functions named kofferdam_*. */
#pragma once

#include "abi.h"
#include "kernel.h"

/* A virtual key has no bits in PKRS. */
#define KD_ACCESS_DISABLE(key) ((key) < KD_KEYS ? 1u << 2 * (key) : 0)
#define KD_WRITE_DISABLE(key) (2 * KD_ACCESS_DISABLE(key))

/* KD_RIGHTS_CORE and KD_RIGHTS_READER, each with write access for the sealed key. */
#define KD_RIGHTS_WRITER (KD_RIGHTS_CORE & ~KD_WRITE_DISABLE(KD_KEY_SEALED))
#define KD_RIGHTS_HANDLER (KD_RIGHTS_READER & ~KD_WRITE_DISABLE(KD_KEY_SEALED))
/*
 * Tells the seal that keys may be changed. The CPU treats it like KD_RIGHTS_WRITER, since the code
 * key's access is disabled anyway.
 */
#define KD_RIGHTS_RETAGGER (KD_RIGHTS_WRITER & ~KD_WRITE_DISABLE(KD_KEY_CODE))

/* KD_RIGHTS_CORE while gates and wrappers may lower rights, and KD_DISARMED otherwise. */
extern u32 kofferdam_core, kofferdam_armed;
#define KD_DISARMED (~0u)

static inline bool kd_is_armed(void)
{
	return READ_ONCE(kofferdam_core) == KD_RIGHTS_CORE;
}

static inline bool kd_is_compartment(u32 rights)
{
	return rights & KD_WRITE_DISABLE(KD_KEY_CORE);
}

/*
 * Take KD_RIGHTS_READER, KD_RIGHTS_MONITOR, or KD_RIGHTS_OPEN: the core's with the private keys.
 * Hand the result to kofferdam_close().
 */
u32 kd_open(u32 rights);
u32 kd_seize_monitor(void);
u32 kd_seize_sealed(void);

/* Switch to `rights` from any others. Does nothing while the monitor is disarmed. */
static inline void kd_switch_rights(u32 rights)
{
	asm volatile("call kd_switch" : "+a"(rights) : : "memory", "cc");
}

struct kd_held {
	ulong flags;
	u32 rights;
};

/* Turn interrupts off and open the sealed key, from any rights. Undo with kd_leave(). */
static inline struct kd_held kd_enter_sealed(void)
{
	ulong flags = irq_save();

	return (struct kd_held){ flags, kd_seize_sealed() };
}

u32 kofferdam_open_code(void);
u32 kofferdam_open_sealed(void);
void kofferdam_close(u32 previous);
void kofferdam_kpatch_changed(enum kd_kpatch state);

static inline void kd_leave(struct kd_held held)
{
	if (held.rights)
		kofferdam_close(held.rights);
	irq_restore(held.flags);
}

/* Write one of the monitor's variables. */
#define kd_set(variable, value)                             \
	do {                                                \
		typeof(variable) new_ = (value);            \
		u32 previous_ = kd_open(KD_RIGHTS_MONITOR); \
		store_release(variable, new_);              \
		kofferdam_close(previous_);                 \
	} while (0)
