// SPDX-License-Identifier: GPL-2.0
/* Look up what the lifter has proved closed: memory that no other module has a pointer to. */
#include "pks/cpu.h"
#include "pks/filter.h"
#include "pks/owner.h"
#include "pks/pages.h"
#include "pks/strict/level.h"
#include "state/copies.h"
#include "heap/pools.h"
#include "judge/judge.h"

/*
 * All of this file runs in the fault handler. Returns how many of `size` bytes from `offset`
 * precede the first closed range. The ranges are sorted, and count from the same base.
 */
static ulong room_among(const struct kd_sgt_closed *range, const struct kd_sgt_closed *end,
			long offset, ulong size)
{
	for (ulong count = end - range; count;) {
		const struct kd_sgt_closed *middle = range + count / 2;
		bool is_before = (long)middle->offset + middle->size <= offset;

		range = is_before ? middle + 1 : range;
		count = is_before ? count - count / 2 - 1 : count / 2;
	}
	if (range == end || range->offset >= offset + (long)size)
		return size;
	return range->offset > offset ? range->offset - offset : 0;
}

/* The alias of `address` in a span of the module area, or 0 if it has none there. */
static ulong alias_in(struct kd_span span, ulong address)
{
	ulong end = PAGE_ALIGN(span.start + span.size), page = span.start & PAGE_MASK;

	if (!in_direct_map(address))
		return span.start && page <= address && address < end ? address : 0;
	for (; span.start && page < end; page += PAGE_SIZE)
		if (kd_entry_at(page) && kd_direct_address(page) == (address & PAGE_MASK))
			return page + address % PAGE_SIZE;
	return 0;
}

static ulong room_in_module(const struct kd_sgt_module *row, ulong address, ulong size)
{
	for (u32 i = 0; i < KD_DATA_SECTIONS; i++) {
		const struct kd_sgt_closed *first = kd_sgt.closed + row->data[i].closed.first;
		const struct kd_sgt_closed *end = first + row->data[i].closed.count;
		ulong base = READ_ONCE(kd_loaded(row)->data[i]), alias;

		if (base &&
		    (alias = alias_in((struct kd_span){ base, end[-1].offset + end[-1].size },
				      address)))
			size = room_among(first, end, alias - base, size);
	}
	return size;
}

static bool is_in_module(const union module *module, ulong address)
{
#define HAS_ALIAS(base, size) alias_in(kd_span_at(module, base, size), address) ||
	return KD_MODULE_REGIONS(HAS_ALIAS) false;
}

/* Is this address a vmap alias of the static data of a module other than the gatekeeper? */
static bool maps_module(ulong address)
{
	kd_list_for_each(module, const union module, &modules, list)
		if (module != &__this_module && is_in_module(module, kd_direct_address(address)))
			return true;
	return false;
}

static bool is_in_copy_module(ulong address)
{
	const union module *module = __module_address(address);

	return module && kd_copied_by(module);
}

/* Is this core-keyed address the monitor's: its data, its lists or a CPU's current domain? */
static bool is_monitors(ulong address)
{
	if (in_vmalloc_space(address))
		return !maps_module(address);
	if (is_in_module(&__this_module, address))
		return true;
	if (kd_filter_on && alias_in((struct kd_span){ (ulong)kd_filter, KD_FILTER_SIZE }, address))
		return true;
	if (in_module_area(address))
		return kd_has_copies && is_in_copy_module(address);
	kd_for_each_possible_cpu(cpu)
		if (kd_direct_address(kd_cpu_page(cpu)) == (kd_direct_address(address) & PAGE_MASK))
			return true;
	return false;
}

/*
 * How many of `size` bytes from an address come before the first closed one. `key` is the core's or
 * a compartment's, and all of those bytes are in one mapping that has it.
 */
ulong kd_room_before_closed(ulong address, u32 key, ulong size)
{
	const struct kd_sgt_compartment *owner = kd_compartment_of_owner(key);

	if (key == KD_KEY_CORE && kd_is_core_data(address))
		return room_among(kd_sgt.core_closed, kd_sgt.core_closed_end,
				  image_address(kd_direct_address(address)) - (ulong)_stext, size);
	/* Nothing is known about the data of a module that is in no compartment. */
	if (key == KD_KEY_CORE)
		return is_monitors(address) ? 0 : size;
	/* A strict compartment shares only what its policy lists. */
	if (!owner || kd_is_strict(owner->rights) || kd_is_closed_heap(address))
		return 0;
	kd_for_each(row, kd_sgt.modules, kd_sgt.modules_end)
		if (kd_compartment_of(row) == owner)
			size = room_in_module(row, address, size);
	return size;
}
