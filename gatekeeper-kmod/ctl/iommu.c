// SPDX-License-Identifier: MIT
/* Devices ignore keys, so only an IOMMU keeps their DMA from protected memory. */
#include <string.h>

#include "ctl.h"

#define GROUPS "/sys/kernel/iommu_groups"
#define DMA_IS_OPEN "a driver can have its device write any memory, whatever its key"

/* The IOMMU's state for the least protected device. */
const char *iommu_state(void)
{
	json_t *groups = folders_of(GROUPS "/*/devices"), *group;
	size_t i;

	json_array_foreach(groups, i, group)
		if (!strcmp(first_line(GROUPS "/%s/type", json_string_value(group)), "identity"))
			return "passthrough";
	return json_array_size(groups) ? "translating" : "absent";
}

void add_iommu_note(json_t *notes)
{
	const char *state = iommu_state();

	if (!strcmp(state, "absent"))
		add_text(notes, "no IOMMU is in use, so " DMA_IS_OPEN
				"; switch it on in the firmware, and boot with intel_iommu=on");
	if (!strcmp(state, "passthrough"))
		add_text(notes, "the IOMMU lets some devices through, so " DMA_IS_OPEN
				"; boot with iommu.passthrough=0, and without iommu=pt");
}
