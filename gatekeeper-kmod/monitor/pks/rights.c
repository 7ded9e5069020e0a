// SPDX-License-Identifier: GPL-2.0
/* Opening a key for a while. The rights follow the task, so the caller may sleep meanwhile. */
#include "pks/cpu.h"

u32 kofferdam_core = KD_DISARMED;
/* The same for guards, which are made for a kernel and not for a bundle: it is KD_RIGHTS_OPEN. */
u32 kofferdam_armed = KD_DISARMED;

/*
 * The rights that may be added to, or 0. With a compartment's rights this write faults, and the
 * monitor raises them if a borrow gate is on the stack. So no caller gains here what the SGT does
 * not give it.
 */
static u32 own_rights(void)
{
	u32 rights;

	if (!kd_is_armed())
		return 0;
	asm volatile("orl $0, %0" : "+m"(kd_this_cpu->word) : : "memory", "cc");
	rights = kd_this_cpu->word;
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

/* Add the sealed key to what is open. */
u32 kofferdam_open_sealed(void)
{
	u32 previous = own_rights();

	if (!(previous & KD_WRITE_DISABLE(KD_KEY_SEALED)))
		return 0;
	kd_switch_rights(previous & ~KD_WRITE_DISABLE(KD_KEY_SEALED));
	return previous;
}

/* Interrupts off. This one takes them whatever the caller's rights are. */
u32 kd_seize_sealed(void)
{
	u32 previous = kd_is_armed() ? (u32)kd_this_cpu->word : 0;

	if (!(previous & KD_WRITE_DISABLE(KD_KEY_SEALED)))
		return 0;
	kd_switch_rights(KD_RIGHTS_WRITER);
	return previous;
}

/* Interrupts off. This one takes the monitor's rights whatever the caller's are. */
u32 kd_seize_monitor(void)
{
	u32 previous = kd_is_armed() ? (u32)kd_this_cpu->word : 0;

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
