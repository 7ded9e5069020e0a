// SPDX-License-Identifier: GPL-2.0
/*
 * With software checks a rewritten module's entry gates have no rights to switch. So the first
 * instruction of each, which is longer than a jump, gives way to a jump to its function.
 */
#include "kernel/kprobes.h"
#include "copies/copies.h"

#define ENDBR "\xf3\x0f\x1e\xfa"
#define ENDBR_SIZE 4

/* Each entry's old bytes. The first is 0 if its gate is as it was. */
static u8 saved[KD_ENTRIES + 1][BRANCH_SIZE];

#define for_each_entry_gate(gate, row)                                   \
	kd_for_each_row(gate, kd_sgt.gates, kd_loaded(row)->form->gates) \
		if (gate->kind == KD_GATE_ENTRY && kd_loaded(row)->presence == KD_REWRITTEN)

static u8 *site_of(const struct kd_sgt_module *row, const struct kd_sgt_gate *gate)
{
	u8 *start = (u8 *)kd_loaded(row)->gates.start + gate->offset;

	return memcmp(start, ENDBR, ENDBR_SIZE) ? start : start + ENDBR_SIZE;
}

static u8 *saved_of(const struct kd_sgt_module *row, const struct kd_sgt_gate *gate)
{
	return saved[row->entries.first + gate->entry];
}

/* No CPU may be running the module. */
void kd_entry_gates_bypass(const struct kd_sgt_module *row)
{
	for_each_entry_gate(gate, row) {
		u32 place = kd_sgt.entries[row->entries.first + gate->entry].place;
		u8 *site = site_of(row, gate), jump[BRANCH_SIZE] = { OP_JMP };
		s32 distance = kd_address_of(kd_loaded(row), place) - (ulong)site - BRANCH_SIZE;

		*saved_of(row, gate) = 0;
		if (kd_is_always_checked(row) || place & KD_IN_INIT ||
		    kd_is_probed(site, BRANCH_SIZE))
			continue;
		memcpy(saved_of(row, gate), site, BRANCH_SIZE);
		memcpy(jump + 1, &distance, sizeof(distance));
		text_poke(site, jump, BRANCH_SIZE);
	}
}

/* All CPUs stopped. */
void kd_entry_gates_restore(const struct kd_sgt_module *row)
{
	for_each_entry_gate(gate, row)
		if (*saved_of(row, gate))
			text_poke(site_of(row, gate), saved_of(row, gate), BRANCH_SIZE);
}

void kd_entry_gates_status(const struct kd_sgt_module *row, struct kd_status *status)
{
	for_each_entry_gate(gate, row)
		status->probed_sites +=
			*saved_of(row, gate) && kd_is_probed(site_of(row, gate), BRANCH_SIZE);
}
