// SPDX-License-Identifier: GPL-2.0
/*
 * Slots: room in the gatekeeper's text for instructions that are moved at run time. Each slot has
 * rows of its own in the gatekeeper's ORC table, which get the state at the original address.
 */
#include "kernel/modules.h"
#include "text/patches.h"

#define ORC_SP_REGISTER 0xf

struct orc_entry {
	short sp_offset, bp_offset;
	u16 flags;
};
_Static_assert(sizeof(struct orc_entry) == SIZE__orc_entry, "orc_entry");

_Static_assert(KD_SLOT_SIZE == KD_SLOT_BYTES && KD_SLOT_FRAMES == KD_SLOT_ROWS, "slots");

struct orc_table {
	s32 *ips;
	struct orc_entry *entries;
	u32 count;
};

extern u8 kd_slots[KD_SLOTS][KD_SLOT_SIZE];
extern s32 __start_orc_unwind_ip[], __stop_orc_unwind_ip[];
extern struct orc_entry __start_orc_unwind[], orc_fp_entry;

/* The original address of each slot's instruction, or 0 if the slot is free. */
static struct {
	ulong site;
	bool retired;
} owners[KD_SLOTS];
u32 kd_slots_used;

static ulong index_of(ulong address)
{
	return (address - (ulong)kd_slots) / KD_SLOT_SIZE;
}

static const u8 *ip_of(const struct orc_table *table, u32 row)
{
	return (u8 *)&table->ips[row] + table->ips[row];
}

/* The index of the ORC row for an address, or -1. The code's module must stay loaded. */
static long orc_row(const u8 *address, struct orc_table *table)
{
	const union module *module = kd_module_of((ulong)address);
	long row = -1;

	*table = (struct orc_table){};
	if (in_kernel_text((ulong)address))
		*table = (struct orc_table){ __start_orc_unwind_ip, __start_orc_unwind,
					     __stop_orc_unwind_ip - __start_orc_unwind_ip };
	else if (module)
		*table = (struct orc_table){
			*(void **)(module->bytes + OFFSET__module__arch__orc_unwind_ip),
			*(void **)(module->bytes + OFFSET__module__arch__orc_unwind),
			*(u32 *)(module->bytes + OFFSET__module__arch__num_orcs)
		};
	for (long end = table->count; row + 1 < end;) {
		long middle = (row + end) / 2;

		if (ip_of(table, middle) <= address)
			row = middle;
		else
			end = middle;
	}
	return row;
}

/* An instruction at or before this address, if ORC vouches that all between them is code. */
const u8 *kd_orc_boundary(const u8 *address)
{
	struct orc_table table;
	long row = orc_row(address, &table);

	return row >= 0 && table.entries[row].flags & ORC_SP_REGISTER ? ip_of(&table, row) : NULL;
}

/* Generated code has no ORC, and is unwound by its frame pointer. */
static struct orc_entry state_at(const u8 *address, u32 pushed)
{
	struct orc_table table;
	long row = orc_row(address, &table);
	struct orc_entry state = row < 0 ? orc_fp_entry : table.entries[row];

	if (!((state.flags ^ KD_ORC_CALL_FLAGS) & ORC_SP_REGISTER))
		state.sp_offset += pushed;
	return state;
}

/* The next free slot after `after`, or the first if that is NULL. NULL if there is none. */
u8 *kd_slot_next(const u8 *after)
{
	for (ulong i = after ? index_of((ulong)after) + 1 : 0; i < KD_SLOTS; i++)
		if (!owners[i].site)
			return kd_slots[i];
	return NULL;
}

/* Fill a slot for the instruction at `site`. `called` is for one that is entered by a call. */
void kd_slot_take(u8 *slot, const struct kd_slot *content, const u8 *site, u32 size, bool called)
{
	const struct orc_entry at_entry = { sizeof(long), 0, KD_ORC_CALL_FLAGS };
	struct orc_table own;
	long first = orc_row(slot + KD_SLOT_SIZE - 1, &own) - (KD_SLOT_FRAMES - 1);
	struct orc_entry states[KD_SLOT_FRAMES];
	s32 ips[KD_SLOT_FRAMES];

	for (u32 i = 0; i < KD_SLOT_FRAMES; i++) {
		typeof(*content->frames) *frame = &content->frames[i];

		ips[i] = slot + frame->offset - (u8 *)&own.ips[first + i];
		states[i] = called ? at_entry : state_at(site + frame->after * size, frame->extra);
	}
	text_poke(&own.ips[first], ips, sizeof(ips));
	text_poke(&own.entries[first], states, sizeof(states));
	text_poke(slot, content->code, KD_SLOT_SIZE);
	WRITE_ONCE(owners[index_of((ulong)slot)].site, (ulong)site);
	kd_slots_used++;
}

/* Mark a slot for kd_slots_reclaim(). Nothing leads to it, but a task may be preempted in it. */
void kd_slot_retire(const u8 *slot)
{
	owners[index_of((ulong)slot)].retired = true;
}

void kd_slots_reclaim(void)
{
	bool waited = false;

	kd_for_each(owner, owners, owners + KD_SLOTS) {
		if (!owner->retired)
			continue;
		if (!waited)
			synchronize_rcu_tasks();
		waited = true;
		WRITE_ONCE(owner->site, 0);
		owner->retired = false;
		kd_slots_used--;
	}
}

/* For an address in a slot, its instruction's original address; else unchanged. Any context. */
ulong kd_slot_origin(ulong address)
{
	return index_of(address) < KD_SLOTS ? READ_ONCE(owners[index_of(address)].site) : address;
}
