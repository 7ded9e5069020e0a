// SPDX-License-Identifier: GPL-2.0
/* Loading, and the order in which protection goes on and off. */
#include "monitor.h"

union mutex kd_lock __core_writes;
u32 kd_mode;
static u32 kpatch_state;
/* Protection went off, and not because anyone asked. */
bool kd_stepped_down;

extern const char kofferdam_sgt[], kofferdam_sgt_end[];

/*
 * Keys come off first, so that from then on it does not matter which rights a task has.
 * synchronize_rcu_tasks() waits for every task that was preempted in the middle of a gate.
 */
static int switch_off(void)
{
	int error = kd_pages_unkey();

	if (error)
		return error;
	WRITE_ONCE(kd_enforcing, false);
	WRITE_ONCE(kofferdam_core, KD_DISARMED);
	/* After this nothing lowers rights, */
	synchronize_rcu_tasks();
	/* after an interrupt every CPU has the core's, */
	kick_all_cpus_sync();
	/* and after this nothing is left that could write the rights word. */
	synchronize_rcu_tasks();
	kd_trampolines_adapt(false);
	kd_verw_in_modules(false);
	kd_realmode_hide(false);
	error = kd_sites_patch(false);
	if (error)
		return error;
	kd_hooks_drain();
	WRITE_ONCE(kd_mode, KD_OFF);
	module_put(&__this_module);
	return 0;
}

static int switch_on(enum kd_mode mode)
{
	int error;

	if (!try_module_get(&__this_module))
		return -ENODEV;
	error = kd_sites_patch(true);
	if (error) {
		module_put(&__this_module);
		return error;
	}
	WRITE_ONCE(kd_mode, mode);
	WRITE_ONCE(kofferdam_core, KD_RIGHTS_CORE);
	/* Wait for whoever passed a call before it was hooked, or found the monitor disarmed. */
	synchronize_rcu_tasks();
	WRITE_ONCE(kd_enforcing, mode == KD_ENFORCE);
	kd_trampolines_adapt(true);
	kd_verw_in_modules(true);
	kd_realmode_hide(true);
	kd_mend_all();
	if (!kd_pages_key_kernel()) {
		kd_modules_key();
		kd_pages_key_monitor();
	}
	if (!kd_key_failures)
		return 0;
	switch_off();
	return -ENOMEM;
}

static void change_mode(enum kd_mode mode)
{
	if (mode != KD_ENFORCE)
		kd_set(kd_enforcing, false);
	kd_set(kd_mode, mode);
	if (mode == KD_ENFORCE && !kd_enforcing) {
		/* A guard that has let a value through must not take it for a bypass. */
		synchronize_rcu_tasks();
		kd_set(kd_enforcing, true);
	}
	kd_mend_all();
}

static const char *cause_of(int error)
{
	if (error == -EBUSY)
		return "a kprobe or another patch is on code that the monitor patches; remove it";
	if (error == -EAGAIN)
		return "a task stays stopped inside code that the monitor patches; try again";
	if (error == -ENOMEM)
		return "there is no memory for page tables; free some and try again";
	return error ? "the gatekeeper is being unloaded" : "";
}

/* Needs kd_lock. */
int kd_set_mode(enum kd_mode mode, char *refusal, ulong size)
{
	const char *unfit;
	int error = 0;

	if (kd_mode != KD_OFF && mode == KD_OFF) {
		error = kd_sites_can_restore() ? switch_off() : -EBUSY;
	} else if (kd_mode != KD_OFF) {
		if (!kd_is_armed() || kd_key_failures) {
			snprintf(refusal, size, "protection is only partly on; revert first");
			return -EBUSY;
		}
		change_mode(mode);
	} else if (mode != KD_OFF) {
		if ((unfit = kd_cpu_unfit())) {
			snprintf(refusal, size, "%s", unfit);
			return -ENODEV;
		}
		if (kd_modules_refuse(refusal, size))
			return -EBUSY;
		error = switch_on(mode);
	}
	if (!error)
		kd_set(kd_stepped_down, false);
	snprintf(refusal, size, "%s", cause_of(error));
	return error;
}

/* Needs kd_lock. */
void kd_status(struct kd_status *status)
{
	u32 previous;

	*status = (struct kd_status){
		.mode = kd_mode,
		.kpatch = READ_ONCE(kpatch_state),
		.stepped_down = kd_stepped_down,
		.violations = READ_ONCE(kd_violations),
	};
	if (kd_mode == KD_OFF)
		return;
	kd_cpu_status(status);
	/* A revert that failed halfway has taken the keys off already. */
	if (!kd_is_armed())
		status->cpus_with_keys = 0;
	previous = kofferdam_open_code();
	mutex_lock(&text_mutex);
	kd_patches_status(status);
	mutex_unlock(&text_mutex);
	kofferdam_close(previous);
	status->unkeyed_code_pages = kd_pages_unkeyed_code();
	status->key_failures = READ_ONCE(kd_key_failures);
}

/* Without the kpatch, the kernel's own reads of code take the slow way, through faults. */
void kofferdam_kpatch_changed(enum kd_kpatch state)
{
	kd_set(kpatch_state, state);
	if (state != KD_KPATCH_ENABLED && kd_is_armed())
		kd_notice(
			"the runtime kpatch was %s; protection is whole, and patching code is slower",
			state == KD_KPATCH_REPLACED ? "replaced" : "removed");
}

/* Only exported symbols are used up to here: in another build, all other addresses are wrong. */
static bool is_planned_kernel(void)
{
	char build_id[sizeof(KD_BUILD_ID) - 1];

	return !copy_from_kernel_nofault(build_id, __start_notes + KD_BUILD_ID_OFFSET,
					 sizeof(build_id)) &&
	       !memcmp(build_id, KD_BUILD_ID, sizeof(build_id));
}

int init_module(void)
{
	const char *problem;
	int error;

	if (!is_planned_kernel()) {
		_printk(KERN_ERR "this bundle was made for another build of the kernel\n");
		return -ENODEV;
	}
	problem = kd_sgt_load(kofferdam_sgt, kofferdam_sgt_end - kofferdam_sgt);
	if (problem) {
		_printk(KERN_ERR "the gate table is damaged: %s\n", problem);
		return -EINVAL;
	}
	__mutex_init(&kd_lock, "kofferdam", NULL);
	kd_pages_init();
	kd_events_init();
	error = kd_modules_init();
	if (error)
		return error;
	error = kd_control_init();
	if (error)
		kd_modules_exit();
	return error;
}

/* Protection is off: it holds a reference while it is on. */
void cleanup_module(void)
{
	kd_control_exit();
	kd_modules_exit();
	kd_events_exit();
}
