// SPDX-License-Identifier: GPL-2.0
/* /proc/kofferdam, through which kofferdam-ctl does everything. */
#include "monitor.h"

static union proc_ops ops;
static void *entry;

static long dispatch(u32 command, void *data)
{
	struct kd_request *request = data;
	long error = 0;

	if (command == KD_GET_EVENT)
		return kd_get_event(data) ? 0 : -ENOENT;
	if (command == KD_GET_MODULE)
		return kd_get_module(data) ? 0 : -ENOENT;
	mutex_lock(&kd_lock);
	if (command == KD_GET_STATUS)
		kd_status(data);
	else if (command == KD_GET_SEQUENCE)
		error = kd_get_sequence(data) ? 0 : -ENOENT;
	else if (request->mode > KD_ENFORCE)
		error = -EINVAL;
	else
		error = kd_set_mode(request->mode, request->refusal, sizeof(request->refusal));
	mutex_unlock(&kd_lock);
	return error;
}

static long control(void *file __unused, u32 command, void *user)
{
	union {
		struct kd_request request;
		struct kd_status status;
		struct kd_event event;
		struct kd_module module;
		struct kd_sequence sequence;
	} data;
	ulong size = command >> 16 & 0x3fff;
	long error;

	if (!capable(CAP_SYS_MODULE))
		return -EPERM;
	if (command != KD_SET_MODE && command != KD_GET_STATUS && command != KD_GET_EVENT &&
	    command != KD_GET_MODULE && command != KD_GET_SEQUENCE)
		return -ENOTTY;
	if (_copy_from_user(&data, user, size))
		return -EFAULT;
	error = dispatch(command, &data);
	return _copy_to_user(user, &data, size) ? -EFAULT : error;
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
