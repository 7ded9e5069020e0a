/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The gatekeeper's parts. Locks, outermost first: kd_lock; kprobe_mutex; ftrace_lock or the CPU
 * hotplug lock; module_mutex; text_mutex; the lock in pages.c.
 */
#pragma once

#include "kernel.h"
#include "abi.h"
#include "cpu.h"
#include "patches.h"
#include "rights.h"
#include "sgt.h"

/* main.c. kd_lock orders changes of mode against each other and against module loads. */
extern union mutex kd_lock;
extern u32 kd_mode;
extern bool kd_stepped_down;
int kd_set_mode(enum kd_mode mode, char *refusal, ulong size);
void kd_status(struct kd_status *status);

/* control.c */
int kd_control_init(void);
void kd_control_exit(void);

/* sites.c */
extern char kd_parked_idt[PAGE_SIZE];
bool kd_sites_can_restore(void);
int kd_sites_patch(bool on);

/* guards.c and checks.S */
extern bool kd_enforcing;
void kd_guards_init(void);
bool kd_guard_trap(struct pt_regs *regs, u32 rights);
void kofferdam_load_idt(const struct descriptor_table *table);

/* realmode.c */
void kd_realmode_hide(bool on);

/* verw.c */
void kd_verw_in_entry_text(bool on);
void kd_verw_in_module(const union module *module, bool on);
void kd_verw_in_modules(bool on);

/* hooks.c */
extern long kd_sleepers;
void kd_hooks_drain(void);

/* trampolines.c */
void kd_trampoline_adapt(const union ftrace_ops *ops, bool on);
void kd_trampolines_adapt(bool on);

/* pages.c */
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
u32 kd_key_at(ulong address);

/* modules.c */
int kd_modules_init(void);
void kd_modules_exit(void);
bool kd_modules_refuse(char *refusal, ulong size);
void kd_modules_key(void);
bool kd_get_module(struct kd_module *module);
const struct kd_sgt_module *kd_module_at(ulong address);
const struct kd_sgt_gate *kd_gate_at(const struct kd_sgt_module *module, ulong address);
bool kd_is_entry(const struct kd_sgt_module *module, ulong address);
bool kd_has_moved_code(ulong address);
bool kd_is_moved_code(ulong address);
const union module *kd_module_of(ulong address);
bool kd_in_monitor(ulong address);
bool kd_is_granted(u32 rights, ulong address);

/* walk.c */
enum kd_exit {
	/* It has not left, or left through a helper gate, or the unwinder cannot tell. */
	KD_UNPRIVILEGED,
	KD_BORROWED,
	/*
	 * With no gate. The verifier has shown that it makes no such call itself, so this is one
	 * that the kernel patched in: ftrace, and with it any livepatch, or a paravirt operation.
	 */
	KD_DIVERTED,
};
enum kd_exit kd_last_exit(struct pt_regs *regs, u32 rights);
bool kd_is_called_by(struct pt_regs *regs, u32 privilege);
ulong kd_isolated_caller(struct pt_regs *regs);

/* fault.c */
enum kd_outcome {
	KD_RESUME,
	KD_RAISE,
	KD_STEP,
};
enum kd_action kd_response(void);
enum kd_outcome kd_judge_fault(struct pt_regs *regs, ulong error, ulong address, u32 key,
			       u32 rights);

/* access.c */
bool kd_access_is_named(const struct pt_regs *regs);
bool kd_access_fail(struct pt_regs *regs, ulong error, ulong address);
bool kd_decode_layout(const u8 *code, struct kd_layout *layout);
void kd_access_drop(struct pt_regs *regs);

/* events.c */
struct kd_violation {
	struct pt_regs *regs;
	u32 rights;
	u32 key;
	ulong source;
	ulong address;
	/* What was aimed at, if that is not the address. */
	const char *target;
	enum kd_access access;
	enum kd_action action;
};
extern ulong kd_violations;
void kd_events_init(void);
void kd_events_exit(void);
void kd_report(const struct kd_violation *violation);
void kd_report_notice(const char text[KD_TEXT_SIZE]);
bool kd_get_event(struct kd_event *event);

/* A macro, since gcc gives variadic functions a frame that our ORC cannot describe. */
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

/* From module.lds */
extern char kd_rodata_start[], kd_rodata_end[], kd_data_start[], kd_data_end[];
