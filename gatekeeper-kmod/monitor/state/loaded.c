// SPDX-License-Identifier: GPL-2.0
/*
 * The addresses of the isolated modules. Written under kd_lock, and read with no lock from any
 * context: a span's size is set last and cleared first. The loader waits for an RCU grace period
 * before it frees a module, which covers the fault handler's use of a descriptor.
 */
#include "tables/functions.h"
#include "pks/rights.h"
#include "state/loaded.h"

struct kd_loaded kd_all_loaded[KD_MODULES + 1];
ulong kd_granted[KD_NAMED_GRANTS + 1];
u8 kofferdam_watched[KD_EXITS + 1];

/* Modules lie no lower than this, however large the image is. */
#define MODULES_START 0xffffffffa0000000UL
/* With few modules, a linear search costs less than setting up the index. */
#define HAS_INDEX (KD_MODULES > 16)

/* For each page of the module area, the SGT row of the last module that had code there. */
static u16 rows_by_page[HAS_INDEX ? (MODULES_END - MODULES_START) / PAGE_SIZE : 1];

static void add_to_index(const struct kd_sgt_module *row, const struct kd_span *span)
{
	for (ulong at = span->start; HAS_INDEX && at < span->start + span->size; at += PAGE_SIZE)
		WRITE_ONCE(rows_by_page[(at - MODULES_START) / PAGE_SIZE], row - kd_sgt.modules);
}

static void publish(struct kd_span *span, const struct kd_span *value)
{
	WRITE_ONCE(span->start, value->start);
	store_release(span->size, value->size);
}

/* Find where the data sections of an isolated module lie. Stripped of its symbols, it has none. */
static void locate_data(const struct kd_sgt_module *row, const union module *module, ulong *bases)
{
	char symbol[KD_NAME_SIZE + KD_TEXT_SIZE];

	for (u32 i = 0; i < KD_DATA_SECTIONS; i++) {
		const struct kd_sgt_data *data = &row->data[i];
		ulong anchor = 0;

		snprintf(symbol, sizeof(symbol), "%s:%s", module->name, kd_sgt.pool + data->anchor);
		if (data->closed.count)
			anchor = module_kallsyms_lookup_name(symbol);
		WRITE_ONCE(bases[i], anchor ? anchor - data->anchor_offset : 0);
	}
}

void kd_loaded_set(const struct kd_sgt_module *row, const struct kd_loaded *new)
{
	struct kd_loaded *loaded = kd_loaded(row);
	u32 previous = kd_open(KD_RIGHTS_MONITOR);

	if (!row->is_built_in)
		add_to_index(row, &new->text);
	add_to_index(row, &new->init_text);
	add_to_index(row, &new->copy);
	loaded->module = new->module;
	locate_data(row, new->module, loaded->data);
	WRITE_ONCE(loaded->form, new->form);
	store_release(loaded->descriptor, new->descriptor);
	store_release(loaded->presence, new->presence);
	publish(&loaded->gates, &new->gates);
	publish(&loaded->moved, &new->moved);
	publish(&loaded->text, &new->text);
	publish(&loaded->init_text, &new->init_text);
	publish(&loaded->copy, &new->copy);
	store_release(loaded->copy_descriptor, new->copy_descriptor);
	kofferdam_close(previous);
}

/* The module no longer runs its copy. Needs the monitor's rights, if keys are on. */
void kd_loaded_clear_copy(const struct kd_sgt_module *row)
{
	store_release(kd_loaded(row)->copy_descriptor, NULL);
	store_release(kd_loaded(row)->copy.size, 0);
}

/* Mark a module absent. `form` stays valid, for a reader that has just found the module. */
void kd_loaded_clear(const struct kd_sgt_module *row)
{
	struct kd_loaded *loaded = kd_loaded(row);
	u32 previous = kd_open(KD_RIGHTS_MONITOR);

	kd_loaded_clear_copy(row);
	store_release(loaded->init_text.size, 0);
	store_release(loaded->text.size, 0);
	store_release(loaded->gates.size, 0);
	store_release(loaded->descriptor, NULL);
	store_release(loaded->presence, KD_ABSENT);
	loaded->module = NULL;
	kd_for_each(base, loaded->data, loaded->data + KD_DATA_SECTIONS)
		WRITE_ONCE(*base, 0);
	kofferdam_close(previous);
}

/* The last module whose gates begin at or before an address, else the first. Gates are sorted. */
static const struct kd_sgt_module *gates_before(ulong address)
{
	const struct kd_sgt_module *row = kd_sgt.modules;

	for (u32 count = KD_MODULES; count > 1; count -= count / 2)
		if (kd_gates_of(row + count / 2) <= address)
			row += count / 2;
	return row;
}

bool kd_is_attached_gate(ulong address)
{
	const struct kd_sgt_module *row = gates_before(address);

	return KD_MODULES && address - kd_gates_of(row) < row->attached.gates_size;
}

static bool holds(const struct kd_sgt_module *row, ulong address)
{
	const struct kd_loaded *loaded = kd_loaded(row);

	return kd_in_span(&loaded->text, address) || kd_in_span(&loaded->gates, address) ||
	       kd_in_span(&loaded->init_text, address) || kd_in_span(&loaded->copy, address);
}

static const struct kd_sgt_module *built_in_at(ulong address)
{
	/* For each function of vmlinux, the number of its row from 1, or 0. */
	extern const u16 kd_function_modules[];
	u32 number = kd_function_modules[kd_function_at(address)];

	return number && load_acquire(kd_all_loaded[number - 1].text.size)
		       ? &kd_sgt.modules[number - 1]
		       : NULL;
}

/* The isolated module whose code is at an address. Its gates and its copy count as its code. */
const struct kd_sgt_module *kd_module_at(ulong address)
{
	const struct kd_sgt_module *found;

	if (!in_module_area(address))
		return KD_BUILT_IN && in_kernel_text(address) ? built_in_at(address) : NULL;
	if (HAS_INDEX && address >= MODULES_START) {
		found = kd_in_monitor(address)
				? gates_before(address)
				: kd_sgt.modules +
					  READ_ONCE(rows_by_page[(address - MODULES_START) /
								 PAGE_SIZE]);
		return holds(found, address) ? found : NULL;
	}
	kd_for_each(row, kd_sgt.modules, kd_sgt.modules_end)
		if (holds(row, address))
			return row;
	return NULL;
}

/* Has the rewriter moved instructions of the isolated module at this address? */
bool kd_has_moved_code(ulong address)
{
	const struct kd_sgt_module *row = kd_module_at(address);

	return row && READ_ONCE(kd_loaded(row)->moved.size);
}

bool kd_is_moved_code(ulong address)
{
	const struct kd_sgt_module *row = kd_module_at(address);

	return row && kd_in_span(&kd_loaded(row)->moved, address);
}

const struct kd_sgt_gate *kd_gate_at(const struct kd_sgt_module *module, ulong address)
{
	const struct kd_sgt_form *form = READ_ONCE(kd_loaded(module)->form);
	const struct kd_sgt_gate *gate = &kd_sgt.gates[form->gates.first];
	ulong offset = address - READ_ONCE(kd_loaded(module)->gates.start);

	if (offset >= form->gates_size)
		return NULL;
	for (u32 count = form->gates.count; count > 1; count -= count / 2)
		if (gate[count / 2].offset <= offset)
			gate += count / 2;
	return gate;
}

static bool is_attached_entry(const struct kd_sgt_module *module, ulong address)
{
	const struct kd_sgt_entry *entry = &kd_sgt.entries[module->entries.first];
	ulong place = address - READ_ONCE(kd_loaded(module)->text.start);

	for (u32 count = module->entries.count; count > 1; count -= count / 2)
		if (entry[count / 2].place <= place)
			entry += count / 2;
	return module->entries.count && place < KD_IN_INIT && entry->place == place;
}

bool kd_is_entry(const struct kd_sgt_module *module, ulong address)
{
	const struct kd_sgt_gate *gate = kd_gate_at(module, address);

	if (READ_ONCE(kd_loaded(module)->presence) == KD_ATTACHED)
		return is_attached_entry(module, address);
	return gate && gate->kind == KD_GATE_ENTRY &&
	       address == READ_ONCE(kd_loaded(module)->gates.start) + gate->offset;
}
