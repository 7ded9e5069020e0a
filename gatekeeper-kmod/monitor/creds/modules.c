// SPDX-License-Identifier: GPL-2.0
/*
 * Which modules import the kernel's cred functions? The loader keeps no list of imports, so a
 * module in no compartment is searched for references to them. All of this runs with interrupts
 * off.
 */
#include "pks/pages.h"
#include "state/loaded.h"
#include "text/patches.h"
#include "creds/creds.h"

#define HINT_BITS 5

struct import {
	const char *name;
	const u8 *function;
};

extern const u8 prepare_creds[], prepare_kernel_cred[], commit_creds[], set_current_groups[];

#define IMPORT(function) { #function, function }
static const struct import committers[] = { IMPORT(commit_creds), IMPORT(set_current_groups), {} };
static const struct import preparers[] = {
	IMPORT(prepare_creds), IMPORT(prepare_kernel_cred), IMPORT(commit_creds), {}
};

/* Addresses at which earlier searches found a reference. Each is checked again before use. */
static ulong hints[1 << HINT_BITS] __core_writes;

static bool find_module(void *cookie, ulong address)
{
	const union module *module;

	address = kd_origin(address);
	module = in_kernel_text(address) ? NULL : __module_address(address);
	if (!kd_module_at(address) && (!module || module == &__this_module))
		return !in_entry_text(address);
	*(ulong *)cookie = address;
	return false;
}

/*
 * The innermost address on the stack that is a module's, or 0. The walk ends at an interrupt.
 * Unlike kd_module_caller(), this passes over BPF programs and trampolines, and stops at a gate.
 */
ulong kd_calling_module(struct pt_regs *regs)
{
	ulong address = 0;

	arch_stack_walk(find_module, &address, current_task(), regs);
	return address;
}

static bool has_exit_to(const struct kd_sgt_module *row, const struct import *imports)
{
	kd_for_each_row(exit, kd_sgt.exits, row->exits)
		for (const struct import *import = imports; import->name; import++)
			if (!strcmp(kd_sgt.pool + exit->name, import->name))
				return true;
	return false;
}

/* Do the four bytes at `address` refer to one of `imports`, as a branch offset or an address? */
static bool is_reference(ulong address, const struct import *imports)
{
	long value = *(s32 *)address;

	for (const struct import *import = imports; import->name; import++) {
		ulong function = (ulong)import->function;
		/* Call depth tracking sends a call to a thunk just before the function. */
		ulong before = function - (address + sizeof(s32) + value);

		if ((ulong)value == function || !before || before == KD_CALL_THUNK_SIZE)
			return true;
	}
	return false;
}

/* Only read-only memory counts: a variable may hold an address that was not imported. */
static bool is_read_only(ulong address)
{
	return (kd_entry_at(address) & (PTE_PRESENT | PTE_WRITABLE)) == PTE_PRESENT;
}

static ulong reference_in(struct kd_span span, const struct import *imports)
{
	for (ulong at = span.start; at + sizeof(s32) <= span.start + span.size; at++) {
		if (at % PAGE_SIZE == 0 && !is_read_only(at))
			break;
		if (is_reference(at, imports))
			return at;
	}
	return 0;
}

static bool was_patched(const union module *module, const struct import *imports)
{
	struct kd_span text = kd_text_of(module);

	for (const struct import *import = imports; import->name; import++)
		if (kd_patches_led_to((u8 *)text.start, (u8 *)text.start + text.size,
				      import->function))
			return true;
	return false;
}

/* Needs readable code. */
static bool refers_to(const union module *module, const struct import *imports)
{
	ulong *hint = &hints[hash_address((ulong)module ^ (ulong)imports, HINT_BITS)];
	ulong address = READ_ONCE(*hint);

	if (__module_address(address) == module && is_read_only(address) &&
	    is_read_only(address + sizeof(s32) - 1) && is_reference(address, imports))
		return true;
#define SEARCH(base, size) reference_in(kd_span_at(module, base, size), imports) ?:
	if ((address = KD_MODULE_REGIONS(SEARCH) 0))
		WRITE_ONCE(*hint, address);
	return address || was_patched(module, imports);
}

static bool imports_any(ulong code, const struct import *imports)
{
	const struct kd_sgt_module *row = kd_module_at(code);
	const union module *module = row ? kd_loaded(row)->module : __module_address(code);
	u32 previous;
	bool found;

	if (row && has_exit_to(row, imports))
		return true;
	if (!module || module == &__this_module)
		return false;
	previous = kd_open(KD_RIGHTS_HANDLER);
	found = refers_to(module, imports);
	kofferdam_close(previous);
	return found;
}

/* Both functions below take any address, and return false unless it is in a module. */
bool kd_module_commits_creds(ulong code)
{
	return imports_any(code, committers);
}

bool kd_module_prepares_creds(ulong code)
{
	return imports_any(code, preparers);
}
