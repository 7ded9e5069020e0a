// SPDX-License-Identifier: GPL-2.0
/* Opening a key for a while. The rights follow the task, so the caller may sleep meanwhile. */
#include "pks/cpu.h"

u32 kofferdam_core = KD_DISARMED;
/* kofferdam_core for guards, but armed as KD_RIGHTS_OPEN: guards don't depend on the bundle. */
u32 kofferdam_armed = KD_DISARMED;

/*
 * Returns the caller's rights if it may add to them, or 0. With a compartment's rights the dummy
 * write below faults, and the monitor raises them if a borrow gate is on the stack. So no caller
 * gains here what the SGT does not give it.
 */
static u32 own_rights(void)
{
	u32 rights;

	if (!kd_is_armed())
		return 0;
	asm volatile("orl $0, %0" : "+m"(kd_this_cpu->cur_domain) : : "memory", "cc");
	rights = kd_this_cpu->cur_domain;
	return kd_is_compartment(rights) ? 0 : rights;
}

/* Any context. */
u32 kd_open(u32 rights)
{
	u32 previous = own_rights();

	if (!previous || previous == rights)
		return 0;
	kd_switch_rights(rights);
	return previous;
}

/* Add write access for the sealed key to the current rights. */
u32 kofferdam_open_sealed(void)
{
	u32 previous = own_rights();

	if (!(previous & KD_WRITE_DISABLE(KD_KEY_SEALED)))
		return 0;
	kd_switch_rights(previous & ~KD_WRITE_DISABLE(KD_KEY_SEALED));
	return previous;
}

/* Like kofferdam_open_sealed(), but works from a compartment's rights too. Interrupts off. */
u32 kd_seize_sealed(void)
{
	u32 previous = kd_is_armed() ? (u32)kd_this_cpu->cur_domain : 0;

	if (!(previous & KD_WRITE_DISABLE(KD_KEY_SEALED)))
		return 0;
	kd_switch_rights(KD_RIGHTS_WRITER);
	return previous;
}

/* Take the monitor's rights, whatever the caller's are. Interrupts off. */
u32 kd_seize_monitor(void)
{
	u32 previous = kd_is_armed() ? (u32)kd_this_cpu->cur_domain : 0;

	if (previous)
		kd_switch_rights(KD_RIGHTS_MONITOR);
	return previous;
}

u32 kofferdam_open_code(void)
{
	return kd_open(KD_RIGHTS_READER);
}

void kofferdam_close(u32 previous)
{
	if (previous)
		kd_switch_rights(previous);
}
