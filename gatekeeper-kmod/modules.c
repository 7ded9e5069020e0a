// SPDX-License-Identifier: GPL-2.0
/* Follow modules as they come and go: where the isolated ones are, and whose their data is. */
#include "monitor.h"

/* What the rewriter adds to a module, and the loader relocates. */
struct kd_descriptor {
	u8 digest[KD_DIGEST_SIZE];
	ulong gates, moved, moved_size;
	ulong grant_count;
	struct kd_grant {
		ulong start, size;
	} grants[];
};

struct span {
	ulong start, size;
};

/*
 * One for each module of the SGT. Written under kd_lock, and read with no lock from any context:
 * a span's size is set last and cleared first. The loader waits for an RCU grace period before
 * it frees a module, which covers the fault handler's use of the descriptor.
 */
static struct loaded {
	const union module *module;
	const struct kd_descriptor *descriptor;
	ulong gates;
	struct span text, init_text, moved;
} loaded[KD_MAX_MODULES];

static union notifier_block notifier __core_writes;

static struct loaded *state_of(const struct kd_sgt_module *row)
{
	return &loaded[row - kd_sgt.modules];
}

static struct span span_at(const union module *module, u32 base, u32 size)
{
	return (struct span){ *(ulong *)(module->bytes + base), *(u32 *)(module->bytes + size) };
}

static bool in_span(const struct span *span, ulong address)
{
	ulong size = load_acquire(span->size);

	return address - READ_ONCE(span->start) < size;
}

static void publish(struct span *span, struct span value)
{
	WRITE_ONCE(span->start, value.start);
	store_release(span->size, value.size);
}

/* The isolated module whose code is at an address. */
const struct kd_sgt_module *kd_module_at(ulong address)
{
	if (!in_module_area(address))
		return NULL;
	kd_for_each(row, kd_sgt.modules, kd_sgt.modules_end)
		if (in_span(&state_of(row)->text, address) ||
		    in_span(&state_of(row)->init_text, address))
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

bool kd_in_monitor(ulong address)
{
	struct span text = span_at(&__this_module, KD_MODULE_TEXT_BASE, KD_MODULE_TEXT_SIZE);

	return in_span(&text, address);
}

/* Has the rewriter moved instructions of the isolated module at this address? */
bool kd_has_moved_code(ulong address)
{
	const struct kd_sgt_module *row = kd_module_at(address);

	return row && READ_ONCE(state_of(row)->moved.size);
}

bool kd_is_moved_code(ulong address)
{
	const struct kd_sgt_module *row = kd_module_at(address);

	return row && in_span(&state_of(row)->moved, address);
}

const struct kd_sgt_gate *kd_gate_at(const struct kd_sgt_module *module, ulong address)
{
	const struct kd_sgt_gate *gate = &kd_sgt.gates[module->first_gate];
	ulong offset = address - READ_ONCE(state_of(module)->gates);

	if (offset >= module->gates_size)
		return NULL;
	for (u32 count = module->gates; count > 1; count -= count / 2)
		if (gate[count / 2].offset <= offset)
			gate += count / 2;
	return gate;
}

bool kd_is_entry(const struct kd_sgt_module *module, ulong address)
{
	const struct kd_sgt_gate *gate = kd_gate_at(module, address);

	return gate && gate->kind == KD_GATE_ENTRY &&
	       address == READ_ONCE(state_of(module)->gates) + gate->offset;
}

/* Interrupts off. */
bool kd_is_granted(u32 rights, ulong address)
{
	kd_for_each(grant, kd_sgt.grants, kd_sgt.grants_end)
		if (address - (ulong)_stext - grant->offset < grant->size)
			return true;
	kd_for_each(row, kd_sgt.modules, kd_sgt.modules_end) {
		const struct kd_descriptor *descriptor = load_acquire(state_of(row)->descriptor);

		if (!descriptor || kd_compartment_of(row)->rights != rights)
			continue;
		kd_for_each(grant, descriptor->grants, descriptor->grants + descriptor->grant_count)
			if (address - grant->start < grant->size)
				return true;
	}
	return false;
}

bool kd_get_module(struct kd_module *module)
{
	const struct kd_sgt_module *row = kd_sgt.modules + module->index;

	if (row >= kd_sgt.modules_end)
		return false;
	module->key = kd_compartment_of(row)->key;
	module->loaded = READ_ONCE(state_of(row)->descriptor) != NULL;
	memcpy(module->name, row->name, KD_NAME_SIZE);
	memcpy(module->compartment, kd_compartment_of(row)->name, KD_NAME_SIZE);
	return true;
}

static const struct kd_sgt_module *isolated(const union module *module)
{
	const struct kd_sgt_module *row = kd_sgt_find(module->name);

	return row && state_of(row)->module == module ? row : NULL;
}

/*
 * A module outside is part of the core, unless it uses an isolated one: it then hands that one
 * its static data, such as an entry for a list. Needs module_mutex.
 */
static u32 data_key(const union module *module)
{
	const struct kd_sgt_module *row = isolated(module);

	if (row)
		return kd_compartment_of(row)->key;
	kd_list_for_each(use, const union module_use, &module->target_list, target_list)
		if (isolated(use->target))
			return KD_KEY_HEAP;
	return KD_KEY_CORE;
}

static void key_module(const union module *module)
{
	u32 key = data_key(module);
	struct span span;

#define KEY_REGION(base_offset, size_offset)              \
	span = span_at(module, base_offset, size_offset); \
	kd_pages_key_data(span.start, span.start + span.size, key);
	KD_MODULE_REGIONS(KEY_REGION)
}

/* Needs kd_lock. module_mutex keeps the loader from freeing any module's memory meanwhile. */
void kd_modules_key(void)
{
	mutex_lock(&module_mutex);
	kd_list_for_each(module, const union module, &modules, list)
		if (module->state != ENUM__module_state__MODULE_STATE_UNFORMED)
			key_module(module);
	mutex_unlock(&module_mutex);
}

static bool names_function(const char *symbol, const char *function)
{
	static const char prefix[] = ".klp.sym.vmlinux.";
	ulong size = strlen(function);

	if (!strncmp(symbol, prefix, sizeof(prefix) - 1))
		symbol += sizeof(prefix) - 1;
	return !strncmp(symbol, function, size) && (!symbol[size] || symbol[size] == ',');
}

/* A livepatch with its own call of a hooked function would go round the hook. Which function? */
static const char *bypassed_hook(const union module *module)
{
#define NAME(function) #function,
	static const char *const hooked[] = { KD_HOOKED_FUNCTIONS(NAME) };
	const union mod_kallsyms *table = module->kallsyms;

	if (!module->klp)
		return NULL;
	kd_for_each(symbol, table->symtab, table->symtab + table->num_symtab)
		kd_for_each(function, hooked, hooked + ARRAY_SIZE(hooked))
			if (names_function(table->strtab + symbol->name, *function))
				return *function;
	return NULL;
}

/* Does a loaded module stand in the way of protection? Needs kd_lock. */
bool kd_modules_refuse(char *refusal, ulong size)
{
	const char *function;

	refusal[0] = 0;
	mutex_lock(&module_mutex);
	kd_list_for_each(module, const union module, &modules, list) {
		if (module->state == ENUM__module_state__MODULE_STATE_UNFORMED)
			continue;
		if (kd_sgt_find(module->name) && !isolated(module))
			snprintf(refusal, size, "%s is already loaded; unload it first",
				 module->name);
		else if ((function = bypassed_hook(module)))
			snprintf(refusal, size,
				 "the livepatch %s calls %s, which the monitor must see",
				 module->name, function);
	}
	mutex_unlock(&module_mutex);
	return refusal[0];
}

static void step_down_for(const union module *module, const char *function)
{
	char refusal[KD_TEXT_SIZE];

	if (kd_set_mode(KD_OFF, refusal, sizeof(refusal))) {
		kd_notice("cannot step down for %s: %s", module->name, refusal);
		return;
	}
	kd_stepped_down = true;
	kd_notice("protection is off: the livepatch %s calls %s", module->name, function);
}

static int module_coming(const union module *module)
{
	const struct kd_sgt_module *row = kd_sgt_find(module->name);
	char symbol[KD_NAME_SIZE + sizeof(KD_DESCRIPTOR_SYMBOL) + 1];
	const struct kd_descriptor *descriptor;
	const char *function;

	snprintf(symbol, sizeof(symbol), "%s:" KD_DESCRIPTOR_SYMBOL, module->name);
	descriptor = (const void *)module_kallsyms_lookup_name(symbol);
	if (descriptor) {
		u32 previous;

		if (!row || memcmp(descriptor->digest, row->digest, KD_DIGEST_SIZE)) {
			kd_notice("refused %s, which is from another bundle", module->name);
			return -EPERM;
		}
		previous = kd_open(KD_RIGHTS_MONITOR);
		state_of(row)->module = module;
		WRITE_ONCE(state_of(row)->gates, descriptor->gates);
		store_release(state_of(row)->descriptor, descriptor);
		publish(&state_of(row)->moved,
			(struct span){ descriptor->moved, descriptor->moved_size });
		publish(&state_of(row)->text,
			span_at(module, KD_MODULE_TEXT_BASE, KD_MODULE_TEXT_SIZE));
		publish(&state_of(row)->init_text,
			span_at(module, KD_MODULE_INIT_TEXT_BASE, KD_MODULE_INIT_TEXT_SIZE));
		kofferdam_close(previous);
	}
	if (kd_mode == KD_OFF)
		return 0;
	if (row && !descriptor) {
		kd_notice("refused the stock %s; use kofferdam-ctl load", module->name);
		return -EPERM;
	}
	if ((function = bypassed_hook(module))) {
		/* The vendor's fix matters more than we do. */
		step_down_for(module, function);
		return kd_mode == KD_OFF ? 0 : -EBUSY;
	}
	return 0;
}

static void module_leaving(const struct kd_sgt_module *row, bool wholly)
{
	u32 previous = kd_open(KD_RIGHTS_MONITOR);

	store_release(state_of(row)->init_text.size, 0);
	if (wholly) {
		store_release(state_of(row)->text.size, 0);
		store_release(state_of(row)->descriptor, NULL);
		state_of(row)->module = NULL;
	}
	kofferdam_close(previous);
}

static void mend_span(struct span span)
{
	kd_mend_new_code((u8 *)span.start, span.size, false);
}

static int admit(const union module *module)
{
	ulong failures = kd_key_failures;
	int error = module_coming(module);

	if (error || kd_mode == KD_OFF)
		return error;
	cpus_read_lock();
	kd_verw_in_module(module, true);
	cpus_read_unlock();
	/* A kprobe can be put on a module that is still coming. */
	kd_lock_kprobes();
	mend_span(span_at(module, KD_MODULE_TEXT_BASE, KD_MODULE_TEXT_SIZE));
	mend_span(span_at(module, KD_MODULE_INIT_TEXT_BASE, KD_MODULE_INIT_TEXT_SIZE));
	kd_unlock_kprobes();
	mutex_lock(&module_mutex);
	key_module(module);
	mutex_unlock(&module_mutex);
	if (failures == kd_key_failures || !isolated(module))
		return 0;
	/* The loader tells no one that has refused a module that it is going. */
	module_leaving(isolated(module), true);
	return -ENOMEM;
}

static int module_changed(union notifier_block *block __unused, ulong state, void *data)
{
	const union module *module = data;
	int error = 0;

	mutex_lock(&kd_lock);
	if (state == ENUM__module_state__MODULE_STATE_COMING)
		error = admit(module);
	else if (isolated(module))
		module_leaving(isolated(module), state == ENUM__module_state__MODULE_STATE_GOING);
	mutex_unlock(&kd_lock);
	return error ? notifier_from_errno(error) : NOTIFY_DONE;
}

int kd_modules_init(void)
{
	notifier.notifier_call = module_changed;
	/* Ahead of tracepoints and trace events, whose notifiers can call into the module. */
	notifier.priority = __INT_MAX__;
	return register_module_notifier(&notifier);
}

void kd_modules_exit(void)
{
	unregister_module_notifier(&notifier);
}
