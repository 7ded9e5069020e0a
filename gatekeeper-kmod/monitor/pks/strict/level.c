// SPDX-License-Identifier: GPL-2.0
/* The strict level's variables that every write of PKRS may read, and its needs of the CPU. */
#include "pks/cpu.h"
#include "pks/strict/level.h"

#define CR4_FSGSBASE (1UL << 16)

u32 kofferdam_strict = KD_DISARMED;
/* Any hook must be able to set this flag, with only the core's rights. */
bool kd_strict_traced __core_writes;
struct kd_stack kd_stacks[KD_STACKS] __core_writes;

/* Why strict gates cannot work on this machine, or NULL. */
const char *kd_strict_unfit(ulong cr4)
{
	if (kd_has_pti)
		return "strict gates do not work with page-table isolation; boot without pti=on";
	if (kd_tracks_call_depth())
		return "strict gates do not work with call depth tracking; boot without retbleed=stuff";
	if (!(cr4 & CR4_FSGSBASE))
		return "strict gates need FSGSBASE; boot without nofsgsbase";
	return NULL;
}
