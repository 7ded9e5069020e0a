/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The gatekeeper's parts. Locks, outermost first: kd_lock; kprobe_mutex; ftrace_lock or the CPU
 * hotplug lock; module_mutex; text_mutex; the lock in pks/pages.c.
 */
#pragma once

#include "kernel.h"
#include "abi.h"
#include "unwind/call.h"
#include "pks/cpu.h"
#include "creds/creds.h"
#include "report/doubtful.h"
#include "heap/heap.h"
#include "state/loaded.h"
#include "pks/paging.h"
#include "text/patches.h"
#include "tables/policy.h"
#include "pks/rights.h"
#include "trap/runaway.h"
#include "tables/sgt.h"
#include "kernel/sleepers.h"
#include "x86/stores.h"
#include "strict/strict.h"
#include "pks/vkeys/vkeys.h"
#include "trap/trap.h"
#include "tables/views.h"

/* main/main.c. kd_lock orders changes of state against each other and against module loads. */
extern union mutex kd_lock;

/* main/apply.c. Wherever a function has a `refusal`, that takes KD_REFUSAL_SIZE bytes of why not.
 */
extern bool kd_keyed, kd_locked, kd_gates_were_used;
int kd_request(struct kd_request *request);
int kd_step_down(char *refusal);
int kd_lock_state(char *refusal);
void kd_status(struct kd_status *status);

/* main/control.c */
int kd_control_init(void);
void kd_control_exit(void);

/* rewrite/sites.c */
extern char kd_parked_idt[PAGE_SIZE];
int kd_sites_patch(u32 milliseconds, char *refusal);
int kd_sites_restore(void);
int kd_patch_stopped(int (*patch)(void *), void *data);

/* kernel/tasks.c */
struct kd_search {
	bool (*is_at)(const struct kd_search *search, ulong address);
	const struct kd_sgt_module *module;
	u32 tag;
	/* How many tasks were found, and the name of the first. */
	u32 count;
	char first[KD_NAME_SIZE];
};
#define KD_IS_AFTER(site) address == (ulong)(site) + BRANCH_SIZE ||
void kd_search_tasks(struct kd_search *search,
		     bool (*matches)(union task_struct *task, const struct kd_search *search));
int kd_stop_machine(int (*function)(void *), void *data);
bool kd_is_unhooked(bool is_after_site, ulong address);
bool kd_await_none(bool (*is_at)(const struct kd_search *search, ulong address), u32 rounds);
void kd_find_runnable(struct kd_search *search);
void kd_find_any(struct kd_search *search);
void kd_find_lingering(struct kd_search *search);
void kd_wake_lingering(void);
void kd_find_inside(struct kd_search *search);

/* guards/guards.c and guards/loads.S */
/* A return thunk counts call depth through %gs, which a CPU lacks as it comes up and in a kexec. */
#define WITHOUT_GS __attribute__((function_return("keep")))
extern bool kd_enforcing;
extern ulong kofferdam_boot_root;
void kd_guards_init(void);
bool kd_guard_trap(struct pt_regs *regs, u32 rights);
void kofferdam_load_idt(const struct descriptor_table *table);

/* text/realmode.c */
u64 *kd_realmode_root(void);
void kd_realmode_hide(bool on);

/* text/verw.c */
void kd_verw_in_entry_text(bool on);
void kd_verw_in_module(const union module *module, bool on);
void kd_verw_in_modules(bool on);

/* text/trampolines.c */
void kd_trampoline_adapt(const union ftrace_ops *ops, bool on);
void kd_trampolines_adapt(bool on);

/* pks/pages.c */
extern ulong kd_key_failures;
void kd_pages_init(void);
void kd_pages_lock(void);
void kd_pages_unlock(void);
void kd_pages_follow_code(ulong start, ulong end);
void kd_pages_release(ulong start);
void kd_pages_key_data(ulong start, ulong end, u32 key);
int kd_pages_key_kernel(void);
void kd_pages_key_monitor(void);
int kd_pages_unkey(void);
ulong kd_pages_unkeyed_code(void);
bool kd_pages_next_code(ulong *start, ulong *stop);
void kd_pages_force(u8 *to, const u8 *bytes, u32 size);
u64 kd_entry_at(ulong address);
u32 kd_key_at(ulong address);
u32 kd_holder_at(ulong address);
ulong kd_direct_address(ulong address);
u32 kd_keys_between(ulong first, ulong end);

/* main/modules.c */
int kd_modules_init(void);
void kd_modules_exit(void);
int kd_modules_attach(u32 milliseconds, char *refusal);
void kd_modules_key(void);

/* main/outside.c */
bool kd_is_trusted(const union module *module);
const char *kd_bypassed_hook(const union module *module);
bool kd_livepatches_refuse(char *refusal);
bool kd_is_others_livepatch(const union module *module);
void kd_livepatches_review(void);
bool kd_is_too_sensitive(const union module *module, const struct kd_policy *policy, char *refusal);
bool kd_outside_refuses(const struct kd_policy *policy, char *refusal);

/* rules/checks.c */
enum kd_access kd_access_of(const struct kd_test *test);

/* judge/seals.c */
int kd_seals_follow(void);
bool kd_is_core_data(ulong address);
bool kd_seals_pass(struct pt_regs *regs, ulong address);
bool kd_seals_refuse(struct kd_violation *violation, u64 word);
bool kd_get_seal(struct kd_name *seal);

static inline bool kd_is_cred_page(ulong address)
{
	return KD_SEALS_CREDS && kd_key_at(address) == KD_KEY_SEALED && !kd_is_table(address) &&
	       !kd_is_core_data(address);
}

/* report/responses.c */
enum kd_action kd_action_for(enum kd_response response);
enum kd_action kd_response(const struct kd_rules *rules, u32 rights);
void kd_quarantine(u32 rights);
bool kd_is_quarantined(u32 compartment);
void kd_quarantine_review(void);
int kd_release(const char *name);

/* report/observe.c */
int kd_observe_init(void);
int kd_observe_open(void);
void kd_observe_exit(void);
void kd_observe_call(u32 exit);
void kd_observe_pointer_call(const struct kd_sgt_module *module, u32 into);
void kd_observe_raise(u32 exit);
void kd_observe_entry(const struct kd_hook *hook, const struct kd_call *call);
void kd_observation_name(struct kd_observation *observation, const struct kd_sgt_module *module,
			 const char *name);
bool kd_get_observation(struct kd_observation *observation);

/* unwind/walk.c */
enum kd_exit {
	/* It has not left, or left through a helper gate, or the unwinder cannot tell. */
	KD_UNPRIVILEGED,
	KD_BORROWED,
	/*
	 * With no gate. The verifier has shown that it makes no such call itself, so this is one
	 * that the kernel patched in: ftrace, and with it any livepatch, a paravirt operation, or
	 * an attached module's static call.
	 */
	KD_DIVERTED,
	/* That too, and the fault is in the very function that it was sent to, as in set_pte(). */
	KD_DIVERTED_LEAF,
};
enum kd_exit kd_last_exit(struct pt_regs *regs, u32 rights);
const struct kd_sgt_gate *kd_last_gate(struct pt_regs *regs, u32 rights);
bool kd_is_called_by(struct pt_regs *regs, u32 privilege);
bool kd_is_called_from(struct pt_regs *regs, u32 key);
bool kd_is_written_by(struct pt_regs *regs, const struct kd_writer *writers, u32 count);
bool kd_is_housekeeping(struct pt_regs *regs);
bool kd_is_trusted_code(struct pt_regs *regs);
ulong kd_isolated_caller(struct pt_regs *regs);
bool kd_trace_breaks_off(struct pt_regs *regs);
ulong kd_module_caller(struct pt_regs *regs);

/* unwind/raise.c */
const struct kd_sgt_gate *kd_lending_gate(const struct pt_regs *regs, u32 rights);

/* trap/fault.c */
bool kd_is_plain_raise(const struct pt_regs *regs, u32 key, u64 word);
enum kd_outcome kd_judge_fault(struct pt_regs *regs, ulong error, ulong address, u32 key, u64 word);
bool kd_is_excused(const struct kd_violation *violation, u64 word);

/* rewrite/port_input.c. The first needs what kd_patch_add() does. */
void kd_trap_port_input(const u8 *code, const u8 *end);
bool kd_port_input_refuses(char *refusal);
bool kd_is_port_input(const struct pt_regs *regs);
bool kd_port_input_drop(struct pt_regs *regs);
enum kd_outcome kd_port_input(struct pt_regs *regs, u64 word);

/* rewrite/reach.c */
const u8 *kd_reached_instruction(const u8 *address);
bool kd_is_named_data(const u8 *address);

/* trap/drop.c */
struct kd_peek {
	/* Where the instruction stores, or 0; and where a string instruction would get to. */
	ulong store, store_end;
	/* It neither reads nor changes the interrupt flag, the trap flag or PKRS. */
	bool can_be_stepped;
};
struct kd_peek kd_access_peek(struct pt_regs *regs);
bool kd_access_is_atomic(const struct pt_regs *regs);
bool kd_access_drop(struct pt_regs *regs, enum kd_access access);

/* judge/access.c */
bool kd_access_is_named(const struct pt_regs *regs);
bool kd_access_fail(struct pt_regs *regs, ulong error, ulong address);
bool kd_decode_layout(const u8 *code, struct kd_layout *layout);
ulong kd_access_size(const struct kd_violation *violation);
ulong kd_access_repeat(const struct kd_violation *violation, ulong room);

/* events/ring.c */
struct kd_violation {
	/* NULL if no trap has led to it. */
	struct pt_regs *regs;
	u32 rights;
	u32 key;
	ulong source;
	/* For a doubtful access: the place in a module that led to it, and whether it is frequent.
	 */
	ulong caller;
	bool is_hot;
	/* The size is known only for a strict compartment's access. */
	ulong address, size;
	/* What was aimed at, if that is not the address, and perhaps whose that is. */
	const char *target, *target_module;
	/* Room for the strict level's name for the address; and who was to be given that. */
	char *place;
	const char *callee;
	/* Tells it from other violations at the same place, for folding. */
	ulong subject;
	/* The rule that it broke, and that rule's counter. */
	const struct kd_test *test;
	ulong *hits;
	/* If the key does not say whose the target is. */
	const char *owner;
	enum kd_access access;
	enum kd_action action;
};
void kd_events_init(void);
void kd_events_exit(void);
void kd_report(const struct kd_violation *violation);
void kd_report_notice(const char text[KD_TEXT_SIZE]);
bool kd_is_reporting(void);
bool kd_events_have_room(void);
void kd_events_status(struct kd_status *status);
bool kd_get_event(struct kd_event *event);

#define kd_notice(...)                                       \
	do {                                                 \
		char text_[KD_TEXT_SIZE];                    \
		snprintf(text_, sizeof(text_), __VA_ARGS__); \
		kd_report_notice(text_);                     \
	} while (0)

/* Keeps kprobes from coming and going. */
static inline void kd_lock_kprobes(void)
{
#if HAS__kprobe_mutex
	mutex_lock(&kprobe_mutex);
#endif
}

static inline void kd_unlock_kprobes(void)
{
#if HAS__kprobe_mutex
	mutex_unlock(&kprobe_mutex);
#endif
}

/* From link/module.lds */
extern char kd_rodata_start[], kd_rodata_end[], kd_data_start[], kd_data_end[];
