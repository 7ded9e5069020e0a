// SPDX-License-Identifier: GPL-2.0
/*
 * Where the isolated modules are. It is written under kd_lock, and read with no lock from any
 * context: a span's size is set last and cleared first. The loader waits for an RCU grace period
 * before it frees a module, which covers the fault handler's use of a descriptor.
 */
#include "monitor.h"

struct kd_loaded kd_all_loaded[KD_MODULES + 1];

/* Modules lie no lower than this, however large the image is. */
#define MODULES_START 0xffffffffa0000000UL
/* A few rows are searched faster than this is set up. */
#define HAS_INDEX (KD_MODULES > 16)

/* For each page of the modules' area, the last row that had code there. */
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

void kd_loaded_set(const struct kd_sgt_module *row, const struct kd_loaded *new)
{
	struct kd_loaded *loaded = kd_loaded(row);
	u32 previous = kd_open(KD_RIGHTS_MONITOR);

	if (!row->is_built_in)
		add_to_index(row, &new->text);
	add_to_index(row, &new->init_text);
	loaded->module = new->module;
	kd_closed_locate(row, new->module, loaded->data);
	WRITE_ONCE(loaded->form, new->form);
	store_release(loaded->descriptor, new->descriptor);
	store_release(loaded->presence, new->presence);
	publish(&loaded->gates, &new->gates);
	publish(&loaded->moved, &new->moved);
	publish(&loaded->text, &new->text);
	publish(&loaded->init_text, &new->init_text);
	kofferdam_close(previous);
	if (kd_has_strict_level(row))
		kd_strict_follow(row);
}

/* `form` stays, for a reader that has just found the module. */
void kd_loaded_clear(const struct kd_sgt_module *row)
{
	struct kd_loaded *loaded = kd_loaded(row);
	u32 previous = kd_open(KD_RIGHTS_MONITOR);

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

static bool holds(const struct kd_sgt_module *row, ulong address)
{
	const struct kd_loaded *loaded = kd_loaded(row);

	return kd_in_span(&loaded->text, address) || kd_in_span(&loaded->gates, address) ||
	       kd_in_span(&loaded->init_text, address);
}

static const struct kd_sgt_module *built_in_at(ulong address)
{
	/* For each function of vmlinux, the number of its row from 1, or 0. */
	extern const u16 kd_homes[];
	u32 number = kd_homes[kd_function_at(address)];

	return number && load_acquire(kd_all_loaded[number - 1].text.size)
		       ? &kd_sgt.modules[number - 1]
		       : NULL;
}

/* The isolated module whose code is at an address. An attached one's gates count as its code. */
const struct kd_sgt_module *kd_module_at(ulong address)
{
	const struct kd_sgt_module *found;

	if (!in_module_area(address))
		return KD_BUILT_IN && in_kernel_text(address) ? built_in_at(address) : NULL;
	if (HAS_INDEX && address >= MODULES_START) {
		found = kd_in_monitor(address)
				? kd_gates_before(address)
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

/* The module must stay for some other reason. */
const union module *kd_module_of(ulong address)
{
	const union module *module;

	__rcu_read_lock();
	module = __module_address(address);
	__rcu_read_unlock();
	return module;
}

/* A module that has started and is not stopping. It stays for as long as kd_lock is held. */
const union module *kd_find_live(const char *name)
{
	const union module *found = NULL;

	mutex_lock(&module_mutex);
	kd_list_for_each(module, const union module, &modules, list)
		if (module->state == ENUM__module_state__MODULE_STATE_LIVE &&
		    !strcmp(module->name, name))
			found = module;
	mutex_unlock(&module_mutex);
	return found;
}

bool kd_in_monitor(ulong address)
{
	struct kd_span text = kd_text_of(&__this_module);

	return kd_in_span(&text, address);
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

static bool may_write(const struct kd_sgt_module *row, ulong address)
{
	const struct kd_descriptor *descriptor = load_acquire(kd_loaded(row)->descriptor);

	if (load_acquire(kd_loaded(row)->presence) == KD_ATTACHED)
		return kd_attached_may_write(row, address);
	if (descriptor)
		kd_for_each_span(span, descriptor, KD_SPANS_GRANTED)
			if (kd_in_span(span, address))
				return true;
	return false;
}

/* Interrupts off. */
bool kd_is_named_writer(u32 rights, u32 key)
{
	const struct kd_rules *rules = load_acquire(kd_rules);
	const struct kd_sgt_compartment *owner = kd_key_owner(key);

	return rules && owner &&
	       kd_policy_lists(rules->policy,
			       rules->policy->conduct[owner - kd_sgt.compartments].writers,
			       kd_rights_number(rights));
}

/* Interrupts off. */
bool kd_is_granted(u32 rights, ulong address, u32 key)
{
	/* Of these a strict compartment gets the reference counts, and no whole object. */
	kd_for_each(grant, kd_sgt.grants, kd_sgt.grants_end)
		if (address - (ulong)_stext - grant->offset < grant->size &&
		    (!kd_is_strict(rights) || grant->size <= sizeof(u64)))
			return true;
	kd_for_each(row, kd_sgt.modules, kd_sgt.modules_end)
		if (kd_compartment_of(row)->rights == rights && may_write(row, address))
			return true;
	return kd_is_named_writer(rights, key);
}

_Static_assert(ARRAY_SIZE((struct kd_module){}.writers) == KD_MAX_NAMED_WRITERS, "abi.h disagrees");

static u32 others_with(u32 key)
{
	u32 found = 0;

	kd_for_each(other, kd_sgt.compartments, kd_sgt.compartments_end)
		if (other->opened & KD_WRITE_DISABLE(key) && !kd_owns(other, key))
			found |= 1 << (other - kd_sgt.compartments);
	return found;
}

static void describe_conduct(struct kd_module *module, const struct kd_sgt_module *row)
{
	const struct kd_policy *policy = kd_rules->policy;

	module->response = policy->conduct[row->compartment].response;
	module->refuses_doubtful = policy->conduct[row->compartment].refuses_doubtful;
	module->restricted = policy->conduct[row->compartment].is_restricted;
	kd_for_each_row(writer, policy->listed, policy->conduct[row->compartment].writers)
		module->writers[module->writer_count++] = *writer;
	module->private_heap = kd_rules->keys && policy->conduct[row->compartment].private_heap;
	kd_for_each_key(key, kd_compartment_of(row)) {
		module->pool_bytes += kd_pool_bytes(key);
		if (!kd_is_tenant(key))
			module->sharers[key] = others_with(key);
	}
	if (kd_strict_is_on() && kd_has_strict_level(row)) {
		module->open_key = kd_compartment_of(row)->open_key;
		module->is_hidden = !!(KD_RIGHTS_CORE & KD_ACCESS_DISABLE(module->key));
		module->stacks = kd_stacks_count(kd_compartment_of(row));
	}
	module->quarantined = kd_is_quarantined(row->compartment);
	for (u32 i = 0; i < row->exits.count; i++)
		module->denied_calls += !!kd_policy_denial(policy, row->exits.first + i);
	kd_for_each_row(entry, kd_sgt.entries, row->entries)
		module->failing_entries +=
			entry->site != KD_NO_SITE && kd_policy_fails(policy, entry);
}

/* Needs kd_lock. */
bool kd_get_module(struct kd_module *module)
{
	const struct kd_sgt_module *row = kd_sgt.modules + module->index;
	struct kd_search search = { .module = row };

	if (row >= kd_sgt.modules_end)
		return false;
	*module = (struct kd_module){
		.index = module->index,
		.key = kd_compartment_of(row)->key,
		.presence = kd_loaded(row)->presence,
		.number = row->compartment,
		.response = KD_KILL,
		.entries = row->entries.count,
	};
	if (kd_is_tenant(module->key)) {
		module->is_tenant = true;
		module->key = kd_keyed ? kd_tenant_key(module->key) : KD_KEY_PARKED;
	}
	memcpy(module->name, row->name, KD_NAME_SIZE);
	memcpy(module->compartment, kd_compartment_of(row)->name, KD_NAME_SIZE);
	if (kd_rules)
		describe_conduct(module, row);
	if (module->presence == KD_ABSENT && kd_find_live(row->name))
		module->presence = KD_UNCONFINED;
	if (module->presence != KD_ATTACHED)
		return true;
	if (kd_is_armed())
		kd_find_inside(&search);
	module->tasks_inside = search.count;
	memcpy(module->task_inside, search.first, KD_NAME_SIZE);
	module->ungated_calls = kd_ungated_calls(row);
	module->is_built_in = row->is_built_in;
	kd_for_each_row(entry, kd_sgt.entries, row->entries)
		module->unhooked_entries += entry->site == KD_NO_SITE;
	return true;
}
