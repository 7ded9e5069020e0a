// SPDX-License-Identifier: GPL-2.0
/* Find the modules in no compartment that stand in the way of keys. */
#include "x86/recode.h"
#include "kernel/modules.h"
#include "pks/rights.h"
#include "state/copies.h"
#include "main/main.h"

/* Why a function is in the way, in words that end with its name. */
struct reason {
	const char *text;
	bool matters_to_software;
};

static bool names_function(const char *symbol, const char *function)
{
	static const char prefix[] = ".klp.sym.vmlinux.";
	ulong size = strlen(function);

	if (!strncmp(symbol, prefix, sizeof(prefix) - 1))
		symbol += sizeof(prefix) - 1;
	return !strncmp(symbol, function, size) && (!symbol[size] || symbol[size] == ',');
}

/* A livepatch names what it replaces by a pointer to a string of its own. */
static const char *replaced_in(const union module *module, struct kd_span span, bool software)
{
#define REPLACED(function, matters) { "replaces " function, matters },
	static const struct reason reasons[] = { KD_IRREPLACEABLE(REPLACED){} };
	const ulong *words = (ulong *)span.start;
	char name[KD_TEXT_SIZE];

	kd_for_each(word, words, words + (words ? span.size / sizeof(*word) : 0)) {
		if (!in_module_area(*word) || kd_module_of(*word) != module)
			continue;
		for (const struct reason *reason = reasons; reason->text; reason++) {
			const char *function = reason->text + sizeof("replaces");
			ulong size = strlen(function) + 1;

			if ((!software || reason->matters_to_software) && size <= sizeof(name) &&
			    !copy_from_kernel_nofault(name, (void *)*word, size) &&
			    !memcmp(name, function, size))
				return reason->text;
		}
	}
	return NULL;
}

static const char *replaced_by(const union module *module, bool software)
{
	u32 previous = kofferdam_open_code();
#define SEARCH(base, size) replaced_in(module, kd_span_at(module, base, size), software) ?:
	const char *reason = KD_MODULE_REGIONS(SEARCH) NULL;

	kofferdam_close(previous);
	return reason;
}

/* What a livepatch does that would go round a hook, as in "calls NAME"; or NULL. */
const char *kd_bypassed_hook(const union module *module, bool software)
{
#define NAME(function, matters) { "calls " #function, matters },
	static const struct reason hooked[] = { KD_HOOKED_FUNCTIONS(NAME) };
	const union mod_kallsyms *table = module->kallsyms;

	if (!is_livepatch(module))
		return NULL;
	kd_for_each(symbol, table->symtab, table->symtab + table->num_symtab)
		kd_for_each(function, hooked, hooked + ARRAY_SIZE(hooked))
			if ((!software || function->matters_to_software) &&
			    names_function(table->strtab + symbol->name,
					   function->text + sizeof("calls")))
				return function->text;
	return replaced_by(module, software);
}

/* Does a loaded livepatch stand in the way of keys? Needs kd_lock. */
bool kd_livepatches_refuse(bool software, char *refusal)
{
	const char *function = NULL;

	mutex_lock(&module_mutex);
	kd_list_for_each(module, const union module, &modules, list)
		if (!function && module->state != ENUM__module_state__MODULE_STATE_UNFORMED &&
		    (function = kd_bypassed_hook(module, software)))
			snprintf(refusal, KD_REFUSAL_SIZE,
				 "the livepatch %s %s, which the monitor must see", module->name,
				 function);
	mutex_unlock(&module_mutex);
	return function;
}

/* A livepatch is loaded, so every entry gate switches: new code may write where the old did not. */
bool kofferdam_patched;

/* Call before a livepatch is enabled, and after it is disabled. Needs kd_lock. */
void kd_livepatches_review(void)
{
	bool found = false, was = kofferdam_patched;

	mutex_lock(&module_mutex);
	kd_list_for_each(module, const union module, &modules, list)
		found |= module->state != ENUM__module_state__MODULE_STATE_UNFORMED &&
			 module->state != ENUM__module_state__MODULE_STATE_GOING &&
			 kd_is_others_livepatch(module);
	mutex_unlock(&module_mutex);
	kd_set(kofferdam_patched, found);
	/* A task may have been preempted in a gate, just after its test. */
	if (found && !was)
		synchronize_rcu_tasks();
}

static const u8 *first_sequence(const struct kd_span *text)
{
	u32 size;

	return kd_find_sequence((u8 *)text->start, (u8 *)text->start + text->size, &size);
}

/* Does the policy refuse a module for sequences left after rewriting? Needs module_mutex. */
bool kd_is_too_sensitive(const union module *module, const struct kd_policy *policy, char *refusal)
{
	const u8 *sequence;
	u32 previous;

	if (!policy->header->preamble.refuses_sensitive || module == &__this_module ||
	    kd_sgt_find(module->name) || kd_copied_by(module) ||
	    kd_policy_trusts(policy, module->name))
		return false;
	previous = kofferdam_open_code();
	sequence = first_sequence(&kd_text_of(module));
	if (!sequence && module->state == ENUM__module_state__MODULE_STATE_COMING)
		sequence = first_sequence(&kd_init_text_of(module));
	kofferdam_close(previous);
	if (sequence)
		snprintf(
			refusal, KD_REFUSAL_SIZE,
			"on_sensitive refuses the sequence at %pS; isolate that module, or trust it",
			sequence);
	return sequence;
}

/* Needs kd_lock. */
bool kd_outside_refuses(const struct kd_policy *policy, char *refusal)
{
	bool refused = false;

	mutex_lock(&module_mutex);
	kd_list_for_each(module, const union module, &modules, list)
		if (!refused && module->state != ENUM__module_state__MODULE_STATE_UNFORMED)
			refused = kd_is_too_sensitive(module, policy, refusal);
	mutex_unlock(&module_mutex);
	return refused;
}
