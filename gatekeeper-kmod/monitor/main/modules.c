// SPDX-License-Identifier: GPL-2.0
/* Follow modules as they come and go: admit them, attach them, and give their data its key. */
#include "kernel/kprobes.h"
#include "pks/filter.h"
#include "pks/pages.h"
#include "pks/strict/level.h"
#include "state/state.h"
#include "events/ring.h"
#include "text/adapt.h"
#include "text/fingerprint.h"
#include "heap/heap.h"
#include "report/doubtful.h"
#include "rewrite/port_input.h"
#include "rewrite/rewrite.h"
#include "copies/copies.h"
#include "rules/rules.h"
#include "strict/strict.h"
#include "main/life_cycle.h"
#include "main/main.h"

/* The time limit for attaching a module that was starting while protection went on. */
#define LATE_ATTACH_MILLISECONDS 2000

static union notifier_block notifier __core_writes;

static const struct kd_sgt_module *isolated(const union module *module)
{
	const struct kd_sgt_module *row = kd_sgt_find(module->name);

	return row && kd_loaded(row)->module == module ? row : NULL;
}

/*
 * The key for a module's data. A module in no compartment is part of the core, unless it uses an
 * isolated one: it may then pass that one its static data, such as a list entry. Needs
 * module_mutex.
 */
static u32 data_key(const union module *module)
{
	const struct kd_sgt_module *row = isolated(module);

	if (row)
		return kd_compartment_of(row)->key;
	if (kd_copied_by(module))
		return kd_key_for_copies();
	kd_list_for_each(use, const union module_use, &module->target_list, target_list)
		if (isolated(use->target))
			return KD_KEY_HEAP;
	return KD_KEY_CORE;
}

static void key_region(const union module *module, const struct kd_span *span)
{
	const struct kd_sgt_module *row = isolated(module);
	ulong end = span->start + span->size;

	if (!row || !kd_has_strict_level(row))
		kd_pages_key_data(span->start, end, data_key(module));
	else
		for (ulong page = span->start; page < end; page += PAGE_SIZE)
			kd_pages_key_data(page, page + PAGE_SIZE, kd_strict_data_key(row, page));
}

static void key_module(const union module *module)
{
	struct kd_span span;

#define KEY_REGION(base_offset, size_offset)                 \
	span = kd_span_at(module, base_offset, size_offset); \
	key_region(module, &span);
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

/*
 * Attach built-in code, and each stock module of the SGT that is running. With software checks,
 * redirect the rewritten ones too. Needs kd_lock.
 */
int kd_modules_attach(u32 milliseconds, char *refusal)
{
	kd_for_each(row, kd_sgt.modules, kd_sgt.modules_end) {
		const union module *module = kd_loaded(row)->module ? NULL
					     : row->is_built_in	    ? &__this_module
								    : kd_find_live(row->name);
		int error = module ? kd_attach(row, module, true, milliseconds, refusal)
				   : kd_attach_rewritten(row, true, milliseconds, refusal);

		if (error)
			return error;
	}
	return 0;
}

static bool step_down_for(const union module *module, const char *function)
{
	char refusal[KD_REFUSAL_SIZE];

	if (kd_step_down(refusal)) {
		kd_notice("refused the livepatch %s, which %s: %s", module->name, function,
			  refusal);
		return false;
	}
	kd_notice("keys are off: the livepatch %s %s", module->name, function);
	return true;
}

static const void *symbol_of(const union module *module, const char *name)
{
	char symbol[2 * KD_NAME_SIZE];

	snprintf(symbol, sizeof(symbol), "%s:%s", module->name, name);
	return (const void *)module_kallsyms_lookup_name(symbol);
}

static int take_copy(const union module *module, const struct kd_copy_descriptor *descriptor,
		     char *refusal)
{
	const struct kd_sgt_module *row = kd_sgt_find(descriptor->module);
	u32 previous = kd_open(KD_RIGHTS_MONITOR);

	if (!row || memcmp(descriptor->digest, row->digest, KD_DIGEST_SIZE))
		snprintf(refusal, KD_REFUSAL_SIZE, "it is from another bundle");
	else if ((kd_is_armed() && !kd_is_always_checked(row)) || kd_copy_of(row)->module)
		snprintf(refusal, KD_REFUSAL_SIZE, "memory keys or another copy are in use");
	else
		*kd_copy_of(row) =
			(struct kd_copy){ (union module *)module, .descriptor = descriptor };
	kofferdam_close(previous);
	return row && kd_copy_of(row)->module == module ? 0 : -EPERM;
}

/* A rewritten module's gates, and every branch to them, must match the SGT in every mode. */
static int take_rewritten(const union module *module, const struct kd_descriptor *descriptor,
			  char *refusal)
{
	const struct kd_sgt_module *row = kd_sgt_find(module->name);
	u32 previous;
	bool differs;

	if (!row || memcmp(descriptor->digest, row->digest, KD_DIGEST_SIZE)) {
		snprintf(refusal, KD_REFUSAL_SIZE, "it is from another bundle");
		return -EPERM;
	}
	kd_lock_kprobes();
	previous = kofferdam_open_code();
	differs = kd_code_differs(module, &row->rewritten, true, refusal);
	kofferdam_close(previous);
	kd_unlock_kprobes();
	if (differs)
		return -EPERM;
	kd_loaded_set(row, &(struct kd_loaded){
				   .presence = KD_REWRITTEN,
				   .module = module,
				   .form = &row->rewritten,
				   .descriptor = descriptor,
				   .text = kd_text_of(module),
				   .init_text = kd_init_text_of(module),
				   .gates = { descriptor->gates, row->rewritten.gates_size },
				   .moved = { descriptor->moved.start, descriptor->moved.size },
			   });
	kd_run(module_admitted, row);
	return kd_rules ? kd_attach_rewritten(row, false, 0, refusal) : 0;
}

/* Has the user asked for more than the default, which lets a healthy module load? */
static bool must_be_confined(const struct kd_sgt_module *row)
{
	const struct kd_compartment_policy *settings =
		&kd_rules->policy->compartments[row->compartment];

	return !kd_rules->audit &&
	       (kd_locked || kd_has_strict_level(row) || settings->refuses_doubtful);
}

/* If the module is let in unattached, module_live() tries again, and reports a failure. */
static int take_stock(const union module *module, const struct kd_sgt_module *row, char *refusal)
{
	return kd_attach(row, module, false, 0, refusal) && must_be_confined(row) ? -EPERM : 0;
}

static void rewrite_span(const struct kd_span *span)
{
	kd_rewrite_new_code((u8 *)span->start, span->size, false);
}

/* Remove what could undo PKS from a new module's code. */
static void rewrite_code(const union module *module, char *refusal)
{
	const struct kd_sgt_module *row = isolated(module);
	struct kd_span text = kd_text_of(module), init_text = kd_init_text_of(module);

	cpus_read_lock();
	kd_verw_in_module(module, true);
	cpus_read_unlock();
	/* A kprobe can be put on a module that is still coming. */
	kd_lock_kprobes();
	rewrite_span(&text);
	rewrite_span(&init_text);
	if (row && kd_copy_in_use(row))
		rewrite_span(&kd_loaded(row)->copy);
	if (row && kd_loaded(row)->presence == KD_ATTACHED)
		rewrite_span(&kd_loaded(row)->gates);
	kd_unlock_kprobes();
	if (kd_port_input_refuses(refusal))
		kd_notice("%s, and load %s again", refusal, module->name);
}

/* Do for a new module what switching the keys on did for the others. */
static int protect(const union module *module, char *refusal)
{
	const struct kd_sgt_module *row = isolated(module);
	ulong failures = kd_key_failures;
	bool refused;

	if (KD_PKS && !kd_software)
		rewrite_code(module, refusal);
	mutex_lock(&module_mutex);
	refused = KD_PKS && !kd_rules->audit && !kd_software &&
		  kd_is_too_sensitive(module, kd_rules->policy, refusal);
	key_module(module);
	mutex_unlock(&module_mutex);
	if (refused)
		return -EPERM;
	kd_heap_follow();
	if (failures == kd_key_failures || !row)
		return 0;
	snprintf(refusal, KD_REFUSAL_SIZE, "there is no memory for its page tables");
	return -ENOMEM;
}

static bool has_rules(const union module *module)
{
	return kd_rules &&
	       (kd_sgt_find(module->name) || kd_policy_mentions(kd_rules->policy, module->name));
}

static int admit(const union module *module, char *refusal)
{
	const struct kd_descriptor *descriptor = symbol_of(module, KD_DESCRIPTOR_SYMBOL);
	const struct kd_copy_descriptor *copy = symbol_of(module, KD_COPY_SYMBOL);
	const struct kd_sgt_module *row = kd_sgt_find(module->name);
	int error = 0;

	if (descriptor)
		error = take_rewritten(module, descriptor, refusal);
	else if (copy)
		error = take_copy(module, copy, refusal);
	else if (row && kd_rules)
		error = take_stock(module, row, refusal);
	if (!error && kd_keyed && kd_rules)
		error = protect(module, refusal);
	if (!error && has_rules(module))
		error = kd_rules_add(module, !kd_rules->audit, refusal);
	return error;
}

static void forget_rewrites(struct kd_span text)
{
	kd_rewrite_forget(text.start, text.size);
}

static void module_going(const union module *module)
{
	forget_rewrites(kd_text_of(module));
	forget_rewrites(kd_init_text_of(module));
	kd_doubtful_forget(module);
	if (has_rules(module))
		kd_rules_remove(module);
	if (isolated(module)) {
		const struct kd_sgt_module *row = isolated(module);

		kd_heap_forget(row);
		kd_loaded_clear(row);
		kd_copy_release(row);
	}
	if (kd_copied_by(module))
		kd_set(kd_copy_of(kd_copied_by(module))->module, NULL);
}

static int module_coming(const union module *module)
{
	const char *function = kd_keyed ? kd_bypassed_hook(module, kd_software) : NULL;
	char refusal[KD_REFUSAL_SIZE];
	int error;

	kd_run(module_coming, module);
	/* The vendor's fix matters more than our keys. */
	if (function && !step_down_for(module, function))
		return -EBUSY;
	if ((error = admit(module, refusal))) {
		kd_notice("refused %s: %s", module->name, refusal);
		/* The loader sends no MODULE_STATE_GOING to the notifier that refused. */
		module_going(module);
	}
	return error;
}

/* The module's init code is about to be freed. If it came before apply, it has missed admit(). */
static void module_live(const union module *module)
{
	const struct kd_sgt_module *row = kd_sgt_find(module->name);
	char refusal[KD_REFUSAL_SIZE];

	if (isolated(module)) {
		kd_redirects_restore_init(row);
		kd_set(kd_loaded(row)->init_text.size, 0);
	} else if (row && kd_rules) {
		if (kd_attach(row, module, true, LATE_ATTACH_MILLISECONDS, refusal)) {
			kd_notice("%s stays unconfined: %s", module->name, refusal);
		} else if (kd_keyed) {
			kd_rewrite_all();
			kd_modules_key();
			kd_heap_follow();
		}
	}
	if (has_rules(module))
		kd_rules_add(module, false, refusal);
	forget_rewrites(kd_init_text_of(module));
}

static int module_changed(union notifier_block *block __unused, ulong state, void *data)
{
	int error = 0;

	mutex_lock(&kd_lock);
	if (kd_is_others_livepatch(data))
		kd_livepatches_review();
	if (state == ENUM__module_state__MODULE_STATE_COMING)
		error = module_coming(data);
	else if (state == ENUM__module_state__MODULE_STATE_LIVE)
		module_live(data);
	else
		module_going(data);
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
