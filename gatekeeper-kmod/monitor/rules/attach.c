// SPDX-License-Identifier: GPL-2.0
/*
 * Send the calls that leave a stock module through its gates in the gatekeeper, and undo that.
 * Its entries are hooked with the rules. With software checks, a stock or a rewritten module is
 * redirected to its copy instead, which makes those calls. All of this needs kd_lock.
 */
#include "kernel/kprobes.h"
#include "pks/strict/level.h"
#include "state/loaded.h"
#include "state/state.h"
#include "text/fingerprint.h"
#include "rewrite/rewrite.h"
#include "copies/copies.h"
#include "rules/rules.h"

#define LONGEST_CALL 6
#define LONGEST_PAUSE 320

/* Each call's original bytes. The loader has rewritten indirect calls to suit the CPU. */
static struct saved {
	bool chosen;
	u8 old[LONGEST_CALL];
} saved[KD_CALLS + 1];
/* The address of each import. */
static ulong imports[KD_EXITS + 1];

struct attaching {
	struct kd_search search;
	struct kd_loaded loaded;
};

static u32 size_of(const struct kd_sgt_call *call)
{
	return call->opcode_size + sizeof(s32);
}

/* Where a call is, or NULL if it is not one to patch or has gone with the init code. */
static u8 *site_of(const struct kd_loaded *loaded, const struct kd_sgt_call *call)
{
	return saved[call - kd_sgt.calls].chosen ? (u8 *)kd_address_of(loaded, call->place) : NULL;
}

static void encode(u8 *bytes, const struct kd_sgt_call *call, const u8 *site, ulong target)
{
	s32 distance = target - (ulong)site - size_of(call);

	memcpy(bytes, call->opcode, call->opcode_size);
	memcpy(bytes + call->opcode_size, &distance, sizeof(distance));
}

static bool leads_to(const struct kd_sgt_call *call, const u8 *site, ulong target)
{
	const u8 *reached = site + size_of(call) + *(s32 *)(site + call->opcode_size);

	return !memcmp(site, call->opcode, call->opcode_size) &&
	       (ulong)kd_past_thunk(reached) == target;
}

static bool has_call_within(const struct kd_sgt_module *row, const struct kd_loaded *loaded,
			    ulong start, ulong end)
{
	kd_for_each_row(call, kd_sgt.calls, row->calls) {
		ulong site = (ulong)site_of(loaded, call);

		if (site && site < end && site + size_of(call) > start)
			return true;
	}
	return false;
}

bool kd_attached_within(ulong start, ulong end)
{
	const struct kd_sgt_module *row = kd_module_at(start);

	return row && (kd_redirect_within(kd_loaded(row), start, end) ||
		       (kd_loaded(row)->presence == KD_ATTACHED &&
			has_call_within(row, kd_loaded(row), start, end)));
}

/* Point the gates at the imports. If a task lingers from an earlier attach, no import has moved. */
static void bind_imports(const struct kd_sgt_module *row)
{
	kd_for_each_row(grant, kd_sgt.named_grants, row->named_grants)
		kd_granted[grant - kd_sgt.named_grants] =
			row->is_built_in ? (ulong)_stext
					 : kd_find_export(kd_sgt.pool + grant->name);
	kd_for_each_row(exit, kd_sgt.exits, row->exits) {
		ulong target = imports[exit - kd_sgt.exits] =
			!*exit->fields	   ? 0
			: row->is_built_in ? (ulong)_stext + exit->callee
					   : kd_find_export(kd_sgt.pool + exit->name);

		for (u32 i = 0; target && i < ARRAY_SIZE(exit->fields) && exit->fields[i]; i++) {
			s32 *field = (s32 *)(kd_gates_of(row) + exit->fields[i]);
			s32 distance = target - (ulong)(field + 1);

			if (*field != distance)
				kd_patches_set_field(field, distance);
		}
	}
}

static bool choose_calls(const struct kd_sgt_module *row, const struct kd_loaded *loaded,
			 char *refusal)
{
	kd_for_each_row(call, kd_sgt.calls, row->calls) {
		bool is_direct = !kd_sgt.exits[call->exit].is_indirect;
		ulong address = kd_address_of(loaded, call->place);
		const u8 *site = (u8 *)address;
		u32 size = size_of(call);
		bool differs;

		if (!site || (is_direct && !imports[call->exit]))
			continue;
		differs = is_direct && !leads_to(call, site, imports[call->exit]);
		if (kd_is_probed(site, size) ||
		    (!call->optional && (differs || kd_patches_within(site, site + size, 0, 0)))) {
			snprintf(refusal, KD_REFUSAL_SIZE,
				 "a kprobe or another patch is on the call at %pS; remove it",
				 site);
			return false;
		}
		if (call->optional &&
		    (differs || has_call_within(row, loaded, address, address + size)))
			continue;
		memcpy(saved[call - kd_sgt.calls].old, site, size);
		saved[call - kd_sgt.calls].chosen = true;
	}
	return true;
}

/*
 * The loader turns a retpoline into a shorter call and a nop, between which a task can return. A
 * redirect covers several instructions, between which a task can be preempted.
 */
static bool is_inside_patch(const struct kd_search *search, ulong address)
{
	const struct kd_loaded *loaded = &((const struct attaching *)search)->loaded;

	return (kd_in_span(&loaded->text, address) || kd_in_span(&loaded->init_text, address)) &&
	       (loaded->copy_descriptor
			? kd_redirect_within(loaded, address, address) != 0
			: has_call_within(search->module, loaded, address, address));
}

/* No CPU may be running the module. */
static int write_calls(const struct attaching *attaching)
{
	const struct kd_sgt_module *row = attaching->search.module;

	kd_gates_were_used = true;
	kd_loaded_set(row, &attaching->loaded);
	if (kd_copy_in_use(row)) {
		kd_copy_write_links(row);
		kd_redirects_write(row);
	}
	kd_for_each_row(call, kd_sgt.calls, row->calls) {
		u8 *site = site_of(&attaching->loaded, call), bytes[LONGEST_CALL];

		if (!site)
			continue;
		encode(bytes, call, site, kd_gates_of(row) + call->gate);
		text_poke(site, bytes, size_of(call));
	}
	return 0;
}

/* All CPUs stopped. */
static int write_if_clear(void *data)
{
	struct attaching *attaching = data;

	kd_find_any(&attaching->search);
	return attaching->search.count ? -EAGAIN : write_calls(attaching);
}

/* Patch a module that has run. Unwind tasks first, to keep the stop_machine() short. */
static int write_running(struct attaching *attaching)
{
	int error;

	kd_survey_begin(&attaching->search);
	error = attaching->search.count ? -EAGAIN : kd_patch_stopped(write_if_clear, attaching);
	kd_survey_end();
	return error;
}

/* All CPUs stopped. */
static int undo_rewrites(void *data)
{
	const struct kd_span *text = data;

	kd_patches_undo((u8 *)text->start, (u8 *)text->start + text->size);
	return 0;
}

/*
 * A module that is attached late may have had sequences removed. Its copy is linked from its code,
 * and redirects overwrite that, so put the loader's bytes back. Sequences are removed again later.
 */
static bool restore_text(struct kd_span *text, char *refusal)
{
	const u8 *start = (u8 *)text->start;

	if (!kd_patches_within(start, start + text->size, 0, 0) ||
	    !kd_patch_stopped(undo_rewrites, text))
		return true;
	snprintf(refusal, KD_REFUSAL_SIZE, "the CPUs could not be stopped; try again");
	return false;
}

static bool prepare_copy(const struct kd_sgt_module *row, struct kd_loaded *loaded, char *refusal)
{
	const struct kd_copy_descriptor *copy = kd_copy_of(row)->descriptor;

	loaded->copy_descriptor = copy;
	if (!kd_copy_fits(row, loaded, refusal) || !restore_text(&loaded->text, refusal) ||
	    !kd_copy_locate(loaded, refusal))
		return false;
	loaded->copy = (struct kd_span){ copy->text, copy->text_size };
	kd_targets_forget();
	return true;
}

static bool prepare(struct attaching *attaching, bool has_run, char *refusal)
{
	const struct kd_sgt_module *row = attaching->search.module;
	struct kd_loaded *loaded = &attaching->loaded;

	memset(&saved[row->calls.first], 0, row->calls.count * sizeof(*saved));
	/* A rewritten module was compared when it was loaded, and has its gates in itself. */
	if (loaded->presence == KD_ATTACHED) {
		if (!row->is_built_in &&
		    kd_code_differs(loaded->module, &row->attached, !has_run, refusal))
			return false;
		bind_imports(row);
	}
	return kd_wants_copy(row) ? prepare_copy(row, loaded, refusal)
				  : choose_calls(row, loaded, refusal);
}

static int attempt(struct attaching *attaching, bool has_run, char *refusal)
{
	int error = -EBUSY;

	kd_lock_code();
	if (prepare(attaching, has_run, refusal))
		error = has_run ? write_running(attaching) : write_calls(attaching);
	kd_unlock_code();
	return error;
}

/* Patch a module, all or nothing. If it has run, wait for any task inside those bytes. */
static int patch(const struct kd_sgt_module *row, const struct kd_loaded *loaded, bool has_run,
		 u32 milliseconds, char *refusal)
{
	struct attaching attaching = { { .is_at = is_inside_patch, .module = row }, *loaded };
	int error = attempt(&attaching, has_run, refusal);
	u32 waited = 0, pause = 10;

	/* Hold only kd_lock while waiting: the task in the way may need another to get out. */
	while (error == -EAGAIN && waited < milliseconds && !msleep_interruptible(pause)) {
		waited += pause;
		pause = pause < LONGEST_PAUSE ? 2 * pause : pause;
		error = attempt(&attaching, has_run, refusal);
	}
	if (error == -EAGAIN)
		snprintf(
			refusal, KD_REFUSAL_SIZE,
			"the task %s stays inside a call of %s that must be patched; try again, or end it",
			attaching.search.first, row->name);
	return error;
}

/* Attach a stock module, or built-in code. */
int kd_attach(const struct kd_sgt_module *row, const union module *module, bool has_run,
	      u32 milliseconds, char *refusal)
{
	struct kd_loaded loaded = {
		.presence = KD_ATTACHED,
		.module = module,
		.form = &row->attached,
		.gates = { kd_gates_of(row), row->attached.gates_size },
		.text = kd_text_of(module),
	};
	u32 previous = kd_open(KD_RIGHTS_MONITOR);
	int error = -EBUSY;

	if (row->is_built_in)
		loaded.text = (struct kd_span){ (ulong)_stext, _etext - _stext };
	if (!has_run)
		loaded.init_text = kd_init_text_of(module);
	if (kd_has_strict_level(row))
		snprintf(
			refusal, KD_REFUSAL_SIZE,
			"%s is strict, so its stock file cannot be attached; use kofferdam-ctl load",
			row->name);
	else if (!row->is_built_in && !kd_has_build_id(module, &row->build_id))
		snprintf(refusal, KD_REFUSAL_SIZE,
			 "%s is not the build that the bundle was made for; retrofit again",
			 row->name);
	else
		error = patch(row, &loaded, has_run, milliseconds, refusal);
	kofferdam_close(previous);
	return error;
}

/* With software checks, redirect a rewritten module to its copy, unless that has been done. */
int kd_attach_rewritten(const struct kd_sgt_module *row, bool has_run, u32 milliseconds,
			char *refusal)
{
	u32 previous;
	int error;

	if (!kd_wants_copy(row) || kd_loaded(row)->presence != KD_REWRITTEN || kd_copy_in_use(row))
		return 0;
	previous = kd_open(KD_RIGHTS_MONITOR);
	error = patch(row, kd_loaded(row), has_run, milliseconds, refusal);
	kofferdam_close(previous);
	return error;
}

u32 kd_ungated_calls(const struct kd_sgt_module *row)
{
	u32 count = row->ungated_calls;

	/* In a module, unchosen calls are alternatives that the loader did not pick: skip them. */
	kd_for_each_row(call, kd_sgt.calls, row->calls)
		count += row->is_built_in && !saved[call - kd_sgt.calls].chosen;
	return count;
}

/* Needs text_mutex, and readable code. */
void kd_attached_status(struct kd_status *status)
{
	kd_for_each(row, kd_sgt.modules, kd_sgt.modules_end) {
		if (kd_copy_in_use(row))
			kd_redirects_status(row, status);
		if (kd_loaded(row)->presence != KD_ATTACHED)
			continue;
		kd_for_each_row(call, kd_sgt.calls, row->calls) {
			const u8 *site = site_of(kd_loaded(row), call);

			if (!site)
				continue;
			status->probed_sites += kd_is_probed(site, size_of(call));
			status->changed_sites +=
				!leads_to(call, site, kd_gates_of(row) + call->gate) &&
				!kd_patches_within(site, site + size_of(call), KD_PATCH_REWRITE, 0);
		}
	}
}

/* All CPUs stopped. A task in a gate returns to the end of its call, which is safe either way. */
static int restore_calls(void *unused __unused)
{
	kd_for_each(row, kd_sgt.modules, kd_sgt.modules_end) {
		if (kd_copy_in_use(row))
			kd_redirects_restore(row);
		if (kd_loaded(row)->presence != KD_ATTACHED)
			continue;
		kd_for_each_row(call, kd_sgt.calls, row->calls) {
			u8 *site = site_of(kd_loaded(row), call);

			if (site)
				text_poke(site, saved[call - kd_sgt.calls].old, size_of(call));
		}
		kd_loaded_clear(row);
	}
	return 0;
}

/* Restore the calls of all attached modules. Keys are off, so run-time rewrites are undone. */
int kd_detach_all(void)
{
	struct kd_status status = {};
	bool any = false;
	int error = 0;

	kd_for_each(row, kd_sgt.modules, kd_sgt.modules_end)
		any |= kd_loaded(row)->presence == KD_ATTACHED || kd_copy_in_use(row);
	kd_lock_code();
	kd_attached_status(&status);
	if (status.changed_sites || status.probed_sites)
		error = -EBUSY;
	else if (any)
		error = kd_patch_stopped(restore_calls, NULL);
	kd_unlock_code();
	return error;
}
