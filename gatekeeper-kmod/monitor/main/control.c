// SPDX-License-Identifier: GPL-2.0
/* /proc/kofferdam, through which kofferdam-ctl does everything. */
#include "state/state.h"
#include "events/ring.h"
#include "heap/heap.h"
#include "report/observe.h"
#include "pgtable/pgtable.h"
#include "judge/judge.h"
#include "judge/strict/edge.h"
#include "rewrite/rewrite.h"
#include "rules/rules.h"
#include "creds/creds.h"
#include "views/views.h"
#include "main/life_cycle.h"
#include "main/main.h"
#include "main/policy_store.h"

void *memdup_user(const void *from, ulong size);

static union proc_ops ops;
static void *entry;

static long found(bool exists)
{
	return exists ? 0 : -ENOENT;
}

static long dispatch_locked(u32 command, void *data)
{
	switch (command) {
	case KD_SET_MODE:
		return kd_request(data);
	case KD_LOCK:
		return kd_lock_state(((struct kd_request *)data)->refusal);
	case KD_RELEASE:
		return kd_release(((struct kd_name *)data)->name);
	case KD_GET_STATUS:
		kd_status(data);
		return 0;
	case KD_GET_MODULE:
		return found(kd_get_module(data));
	case KD_GET_SEQUENCE:
		return found(kd_get_sequence(data));
	case KD_GET_RULE:
		return found(kd_get_rule(data));
	case KD_GET_ALLOCATOR:
		return found(kd_get_allocator(data));
	case KD_GET_SEAL:
		return found(kd_get_seal(data));
	case KD_GET_CREDS:
		return found(kd_creds_check(data));
	case KD_GET_PROGRAM:
		return found(kd_get_program(data));
	case KD_GET_VIEW_RECORD:
		return found(kd_get_view_record(data));
	default:
		return found(kd_get_trusted(data));
	}
}

/* Events, and the summary that gives their rules' origins, can be read while a change is waiting
 * for a task. */
static long dispatch(u32 command, void *data)
{
	long error;

	if (command == KD_GET_EVENT)
		return found(kd_get_event(data));
	if (command == KD_GET_OBSERVATION)
		return found(kd_get_observation(data) || kd_get_strict_record(data));
	if (command == KD_GET_SUMMARY)
		return found(kd_get_summary(data));
	/* The walk grows with the machine, and module loading needs kd_lock. */
	if (command == KD_GET_TABLES)
		return kd_pgtables_check(data);
	mutex_lock(&kd_lock);
	error = dispatch_locked(command, data);
	mutex_unlock(&kd_lock);
	if (command == KD_SET_MODE)
		kd_run(after_request);
	return error;
}

static bool is_known(u32 command)
{
	static const u32 commands[] = {
		KD_SET_MODE,	 KD_GET_STATUS, KD_GET_EVENT,	  KD_GET_MODULE,
		KD_GET_SEQUENCE, KD_GET_RULE,	KD_GET_TRUSTED,	  KD_GET_OBSERVATION,
		KD_RELEASE,	 KD_LOCK,	KD_GET_ALLOCATOR, KD_GET_TABLES,
		KD_GET_SEAL,	 KD_GET_CREDS,	KD_GET_PROGRAM,	  KD_GET_VIEW_RECORD,
		KD_GET_SUMMARY
	};

	kd_for_each(known, commands, commands + ARRAY_SIZE(commands))
		if (*known == command)
			return true;
	return false;
}

static long control(void *file __unused, u32 command, void *user)
{
	ulong size = command >> 16 & 0x3fff;
	void *data;
	long error;

	if (!capable(CAP_SYS_MODULE))
		return -EPERM;
	if (!is_known(command))
		return -ENOTTY;
	data = memdup_user(user, size);
	if (is_error(data))
		return (long)data;
	error = dispatch(command, data);
	if (_copy_to_user(user, data, size))
		error = -EFAULT;
	kfree(data);
	return error;
}

static long no_seek(void *file __unused, long offset __unused, int whence __unused)
{
	return -EINVAL;
}

int kd_control_init(void)
{
	ops.proc_ioctl = control;
	ops.proc_lseek = no_seek;
	entry = proc_create(KD_PROC_NAME, 0600, NULL, &ops);
	return entry ? 0 : -ENOMEM;
}

void kd_control_exit(void)
{
	proc_remove(entry);
}
