// SPDX-License-Identifier: GPL-2.0
/* Loading and unloading. */
#include "pks/domain.h"
#include "state/state.h"
#include "main/life_cycle.h"
#include "main/main.h"

extern const char kofferdam_sgt[], kofferdam_sgt_end[];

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
	if (KD_TRACING_BREAKS_STUFFING && kd_tracks_call_depth()) {
		_printk(KERN_ERR "this kernel's ftrace crashes under retbleed=stuff\n");
		return -ENODEV;
	}
	problem =
		kd_sgt_load(kofferdam_sgt, kofferdam_sgt_end - kofferdam_sgt) ?: kd_domains_check();
	if (problem) {
		_printk(KERN_ERR "the gate table is damaged: %s\n", problem);
		return -EINVAL;
	}
	__mutex_init(&kd_lock, "kofferdam", NULL);
	kd_run(init);
	error = kd_try(allocate) ?: kd_modules_init();
	if (!error && (error = kd_control_init()))
		kd_modules_exit();
	if (error)
		kd_run(free);
	return error;
}

/* Protection is off by now, since the gatekeeper pins itself while it is on. */
void cleanup_module(void)
{
	kd_control_exit();
	kd_modules_exit();
	kd_run(exit);
	kd_run(free);
}
