/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/* What the gatekeeper and kofferdam-ctl say to each other, through ioctls on /proc/kofferdam. */
#pragma once

#define KD_PROC_NAME "kofferdam"
#define KD_NAME_SIZE 56
#define KD_TEXT_SIZE 128

enum kd_mode {
	KD_OFF,
	KD_AUDIT,
	KD_ENFORCE,
};

enum kd_kpatch {
	KD_KPATCH_ABSENT,
	KD_KPATCH_ENABLED,
	KD_KPATCH_REPLACED,
};

enum kd_access {
	KD_READ,
	KD_WRITE,
	KD_CALL,
	/* Not a violation: the monitor has something to say, in `target`. */
	KD_NOTICE,
	KD_INSTRUCTION,
};

enum kd_action {
	KD_LOGGED,
	KD_BLOCKED,
	KD_KILLED,
};

/* Whose code a sensitive sequence is in. */
enum kd_area {
	KD_KERNEL,
	KD_ISOLATED,
	KD_MONITOR,
	KD_OUTSIDE,
	KD_GENERATED,
	KD_TRAMPOLINE,
};

/* Why it is still there. */
enum kd_reason {
	KD_NO_REASON,
	/* These three are the plan's; see kernel_patches.py. */
	KD_BRING_UP,
	KD_IDENTITY_MAPPED,
	KD_NO_GUARD_FITS,
	KD_INTENDED,
	KD_UNKNOWN_CODE,
	KD_KERNELS_SITE,
	KD_NO_TACTIC,
	KD_NO_SLOT,
};

/* Apply, change the mode, or revert. */
struct kd_request {
	unsigned int mode;
	char refusal[2 * KD_TEXT_SIZE];
};

struct kd_status {
	unsigned int mode;
	unsigned int kpatch;
	unsigned int stepped_down;
	unsigned int cpus;
	unsigned int cpus_with_keys;
	unsigned long changed_sites;
	unsigned long probed_sites;
	unsigned long patched;
	unsigned long mended;
	unsigned long unkeyed_code_pages;
	unsigned long key_failures;
	unsigned long pkrs_writes;
	unsigned long raises;
	unsigned long steps;
	unsigned long interrupts;
	unsigned long nmis;
	unsigned long switches;
	unsigned long violations;
};

/* Ask for the isolated module with this index. */
struct kd_module {
	unsigned int index;
	unsigned int key;
	unsigned int loaded;
	char name[KD_NAME_SIZE];
	char compartment[KD_NAME_SIZE];
};

/* Ask for the first event whose sequence number is at least `sequence`. They start at 1. */
struct kd_event {
	unsigned long sequence;
	unsigned long nanoseconds;
	unsigned long address;
	unsigned long count;
	unsigned int access;
	unsigned int action;
	int pid;
	char task[16];
	char compartment[KD_NAME_SIZE];
	char owner[KD_NAME_SIZE];
	char source[KD_TEXT_SIZE];
	char caller[KD_TEXT_SIZE];
	char target[KD_TEXT_SIZE];
};

/* Ask for the first sequence without a guard at or after `address`. */
struct kd_sequence {
	unsigned long address;
	unsigned int area;
	unsigned int reason;
	char place[KD_TEXT_SIZE];
};

/* _IOWR, so that the number changes with the structure. A new meaning needs a new number too. */
#define KD_IOCTL(number, type) (0xc000b900u | sizeof(type) << 16 | (number))
#define KD_SET_MODE KD_IOCTL(1, struct kd_request)
#define KD_GET_STATUS KD_IOCTL(2, struct kd_status)
#define KD_GET_EVENT KD_IOCTL(6, struct kd_event)
#define KD_GET_MODULE KD_IOCTL(4, struct kd_module)
#define KD_GET_SEQUENCE KD_IOCTL(5, struct kd_sequence)
