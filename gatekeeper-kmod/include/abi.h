/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/* The ioctl interface between the gatekeeper and kofferdam-ctl, on /proc/kofferdam. */
#pragma once

#define KD_PROC_NAME "kofferdam"
#define KD_NAME_SIZE 56
#define KD_TEXT_SIZE 128
#define KD_CALL_NAME_SIZE 32
#define KD_REFUSAL_SIZE 256
#define KD_STACK_SIZE 1024
/* 32 hex digits, and room for the terminating NUL. */
#define KD_IDENTITY_SIZE 40
#define KD_REGISTER_ARGUMENTS 6
/* For this long after an event, repeats of it only increase its count. */
#define KD_FOLD_NANOSECONDS 1000000000UL
/* ECANCELED. A policy module's init returns it on success, so that the module never stays. */
#define KD_POLICY_TAKEN 125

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
	/* Broken checks and blocks: `target` is the function, `address` the refused value. */
	KD_ARGUMENT,
	KD_RETURN,
	KD_BLOCK,
	/* A check whose pointer could not be read; `address` is that pointer. */
	KD_UNREADABLE,
	/* A call into a compartment that is in quarantine. */
	KD_ENTRY,
	/* A strict compartment would give the callee in `subject` a pointer to the target. */
	KD_POINTER,
	/*
	 * Violations of a kernel view, by the program in `owner` during the system call in
	 * `subject`: it entered a function outside its view; or, while hardened, made a call or a
	 * return that the kernel's call graph does not have.
	 */
	KD_UNREACHABLE,
	KD_STRAY_CALL,
	KD_STRAY_RETURN,
};

enum kd_action {
	KD_LOGGED,
	KD_BLOCKED,
	KD_KILLED,
	KD_QUARANTINED,
	KD_PANICKED,
	/* Not a violation: the access is doubtful, and has been let through. */
	KD_ALLOWED,
};

/* A compartment's on_violation. */
enum kd_response {
	KD_LOG,
	KD_KILL,
	KD_QUARANTINE,
	KD_PANIC,
};

enum kd_presence {
	KD_ABSENT,
	KD_REWRITTEN,
	KD_ATTACHED,
	/* The stock module is loaded and runs as part of the core. */
	KD_UNCONFINED,
};

enum kd_rule_state {
	/* The rule's module is not loaded. */
	KD_WAITING,
	KD_IN_FORCE,
	/* The rule's module is another build, or its hook has been removed. */
	KD_MISSED,
};

/* Whose code a sensitive sequence is in. */
enum kd_area {
	KD_KERNEL,
	KD_ISOLATED,
	KD_MONITOR,
	KD_OUTSIDE,
	KD_GENERATED,
	KD_TRAMPOLINE,
	KD_IN_ATTACHED,
};

/* Why a sensitive sequence has been neither removed nor guarded. */
enum kd_reason {
	KD_NO_REASON,
	/* These three are decided offline; see kernel_patches.py. */
	KD_BRING_UP,
	KD_IDENTITY_MAPPED,
	KD_NO_GUARD_FITS,
	KD_INTENDED,
	KD_UNKNOWN_CODE,
	KD_KERNELS_SITE,
	KD_NO_TACTIC,
	KD_NO_SLOT,
	KD_USER_TABLES,
};

/*
 * Apply, change what is applied, or revert. All or nothing. A revert fails with EINPROGRESS if
 * protection is off but tasks are still inside gates, or hooks are stuck; ask again later.
 */
struct kd_request {
	unsigned int mode;
	unsigned int gates_only;
	/* Enforce the keys by software checks, and not by PKS. */
	unsigned int software;
	/* Count each gate's use, as audit mode does anyway. */
	unsigned int profile;
	/* How long to wait for a task that is inside code to be patched. */
	unsigned int milliseconds;
	/* The identity of the policy in force, or of the last one a policy module handed over. */
	char policy[KD_IDENTITY_SIZE];
	char refusal[KD_REFUSAL_SIZE];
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
	unsigned long rewritten;
	unsigned long unkeyed_code_pages;
	unsigned long key_failures;
	unsigned long pkrs_writes;
	unsigned long raises;
	unsigned long steps;
	unsigned long interrupts;
	unsigned long nmis;
	unsigned long switches;
	unsigned long stores;
	/* Writes let through by the monitor: beside a sealed variable, and to a sealed table. */
	unsigned long neighbour_writes, table_writes;
	/* Hardware keys assigned to virtual keys, and writes by compartments while evicted. */
	unsigned long key_loans, evicted_writes;
	/* Software checks that the filter has sent to the monitor. */
	unsigned long slow_checks;
	unsigned long violations;
	/* Doubtful accesses that faulted and were let through, and the sites that made them. */
	unsigned long doubtful_accesses, doubtful_sites;
	/* Pages that lost their key because doubtful writes, or reads of code, kept faulting. */
	unsigned long opened_data_pages, opened_code_pages;
	unsigned long events;
	/* Events that were overwritten before anyone had read them. */
	unsigned long dropped;
	/* Entries and checked functions that could not be hooked, or have lost their hook. */
	unsigned long lost_hooks;
	/* Calls that no rule has judged, because its kprobe missed them. */
	unsigned long unjudged_calls;
	/* With protection off: hooks that ftrace cannot remove. */
	unsigned int stuck_hooks;
	/* With protection off: tasks yet to return through a gate, and the name of the first. */
	unsigned int lingering;
	char lingering_task[KD_NAME_SIZE];
	unsigned int gates_only;
	/* Software checks are applied; and a revert that failed has left them without effect. */
	unsigned int software, filter_is_off;
	unsigned int profile;
	unsigned int locked;
	unsigned int refuses_sensitive;
	unsigned int outside_refuses_doubtful;
	/* A strict compartment's stack trace is trusted when it blames a write on a tracer. */
	unsigned int traced;
	/* With page-table isolation, the pages of the entry code have no key. */
	unsigned int has_pti;
	/* A kexec or kdump kernel is loaded; its last step runs in a page that is not ours. */
	unsigned int has_kexec_page;
	unsigned int seals_tables;
	/* The kernel has inlined the function by which vmap would be given keys. */
	unsigned int lacks_vmap_hook;
	/* For views. Functions with no ftrace site are in neither count. */
	unsigned int checked_functions, unchecked_functions, checked_returns;
	char policy[KD_IDENTITY_SIZE];
};

/* Sealed page tables: the checker's counts, and the pool's unused bytes. ENOENT without keys. */
struct kd_tables {
	unsigned long checked, unkeyed, pool_bytes;
};

/* The state of sealed credentials. Fails with ENOENT if credentials are not sealed. */
struct kd_creds {
	/* All tasks, tasks whose cred has no key, and creds from before apply. */
	unsigned long tasks, unkeyed, adopted, pool_bytes;
	/* How often the sealed key was opened for creds, and how often a write to one faulted. */
	unsigned long openings, faults;
};

/* Ask for the isolated module with this index. */
struct kd_module {
	unsigned int index;
	unsigned int key;
	unsigned int presence;
	/* The compartment's number, and the numbers of the others that may write its memory. */
	unsigned int number;
	unsigned int writers[32], writer_count;
	/* The compartment has a virtual key; `key` is the hardware key that it has just now. */
	unsigned int is_vkey;
	unsigned int private_heap;
	unsigned int refuses_doubtful;
	unsigned long pool_bytes;
	/* Strict level: the key of its shared memory, and whether the rest is unreadable. */
	unsigned int open_key, is_hidden, stacks;
	/* For each key of the compartment, a bit for each other compartment that has it too. */
	unsigned short sharers[16];
	unsigned int response;
	unsigned int quarantined;
	/* The compartment's policy has a can_call list. */
	unsigned int restricted;
	/* These counts are for the module alone, not for its compartment. */
	unsigned int denied_calls;
	unsigned int entries;
	/* Entries that a quarantine makes fail. */
	unsigned int failing_entries;
	/* The module has been redirected to its checked copy. */
	unsigned int runs_copy;
	/* Its compartment has software checks even where there are keys. */
	unsigned int is_always_checked;
	/* Tasks that entered before the attach or the redirect, and so are not confined. */
	unsigned int tasks_inside;
	/* If attached: entries with no ftrace site, which run with their caller's rights. */
	unsigned int unhooked_entries;
	/* If attached: static calls, which have no gate. */
	unsigned int ungated_calls;
	/* The "module" is a set of functions of vmlinux. It counts as attached. */
	unsigned int is_built_in;
	char name[KD_NAME_SIZE];
	char compartment[KD_NAME_SIZE];
	/* The name of the first task counted in `tasks_inside`. */
	char task_inside[KD_NAME_SIZE];
};

/* Ask for the check or block with this index. A rule for two functions counts as two. */
struct kd_rule {
	unsigned int index;
	/* KD_ARGUMENT, KD_RETURN or KD_BLOCK */
	unsigned int access;
	unsigned int state;
	unsigned int line;
	/* Calls that have failed the rule; and calls judged by it in an audit or a profile. */
	unsigned long hits, evaluations;
	/* Empty for vmlinux. */
	char module[KD_NAME_SIZE];
	char function[KD_TEXT_SIZE];
	char subject[KD_NAME_SIZE];
};

/* Ask for the summary of the policy in force, which is JSON, from `offset` on. */
struct kd_summary {
	unsigned int offset, size;
	char policy[KD_IDENTITY_SIZE];
	char text[4096];
};

/* Ask for the allocator with this index: what it has given a module since the keys went on. */
struct kd_allocator {
	unsigned int index;
	/* The allocator returns per-CPU data, or part of a kernel structure. */
	unsigned int is_apart;
	/* Its memory is proved never to leave the compartment, so no other may write it. */
	unsigned int never_escapes;
	unsigned long bytes, keyed;
	char module[KD_NAME_SIZE];
	char function[KD_TEXT_SIZE];
};

/* Ask for the trusted module or sealed variable with this index, or name one to release. */
struct kd_name {
	unsigned int index;
	char name[KD_NAME_SIZE];
};

/* Ask for the confined program with this index. */
struct kd_program_state {
	unsigned int index, response, tasks;
	/* How many system calls the program's profile has. */
	unsigned int system_calls;
	char name[KD_NAME_SIZE];
};

enum kd_view_record_kind {
	/* The program has entered the function `name` in a system call. */
	KD_VIEW_RECORD_REACH,
	/* The module `name` has called the kernel on the program's behalf. */
	KD_VIEW_RECORD_MODULE,
	/* How often any task has entered the function. */
	KD_VIEW_RECORD_CALLS,
	/* Some REACH or MODULE records were lost for lack of room. */
	KD_VIEW_RECORD_FULL,
};

/* Ask for the first audit record about confined programs, from `index` on. */
struct kd_view_record {
	unsigned int index, kind;
	unsigned long count;
	char program[KD_NAME_SIZE], call[KD_CALL_NAME_SIZE], name[KD_TEXT_SIZE];
};

enum kd_seen {
	/* The module called the import `name`. */
	KD_SEEN_CALL,
	/* The module called through a pointer into the compartment `name`, or the core. */
	KD_SEEN_POINTER_CALL,
	/* The module was entered at the function `name`. */
	KD_SEEN_ENTRY,
	/* Strict level: the module's function `name` wrote the core's memory with no grant. */
	KD_SEEN_WRITE,
	/* Strict level: the core used what `name` allocated; "*" means the static data. */
	KD_SEEN_SHARED,
	/* Strict level: the module gave the import `name` a pointer into protected memory. */
	KD_SEEN_POINTER,
	/* Strict level: a store in the function `name` faulted, with a grant or without. */
	KD_SEEN_STORE,
	/* Like KD_SEEN_SHARED, but by the compartment that `cache` names. */
	KD_SEEN_SHARER,
	/* The module was entered with the rights of the compartment `name`, or the core's. */
	KD_SEEN_CROSSING,
	/* Only `count` is set: how many observations were lost because their table was full. */
	KD_SEEN_LOST,
};

/* Ask for the first observation of an audit or a profile, from `index` on. */
struct kd_observation {
	unsigned int index;
	unsigned int kind;
	unsigned long count;
	/* Part of `count`: calls whose callee was raised, or entries that came by the gate. */
	unsigned long part;
	/* For an entry: the least and most of each argument register, signed, as 32 and 64 bits. */
	long narrow[KD_REGISTER_ARGUMENTS][2];
	long wide[KD_REGISTER_ARGUMENTS][2];
	/* For a write: the kind of memory, the bytes if they matter, and an object's cache. */
	unsigned int memory, offset, size, object_size;
	char cache[KD_NAME_SIZE];
	char module[KD_NAME_SIZE];
	char compartment[KD_NAME_SIZE];
	char name[KD_TEXT_SIZE];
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
	/* For a check or block: its line in the policy, and what it looks at. */
	unsigned int line;
	char subject[KD_NAME_SIZE];
	/* Innermost first, each frame followed by a newline. */
	char stack[KD_STACK_SIZE];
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
#define KD_GET_RULE KD_IOCTL(7, struct kd_rule)
#define KD_GET_TRUSTED KD_IOCTL(8, struct kd_name)
#define KD_GET_OBSERVATION KD_IOCTL(9, struct kd_observation)
/* Fails with ENOENT for an unknown name, EALREADY if it is not in quarantine, EROFS if locked. */
#define KD_RELEASE KD_IOCTL(10, struct kd_name)
/* Uses only `refusal`. */
#define KD_LOCK KD_IOCTL(11, struct kd_request)
#define KD_GET_ALLOCATOR KD_IOCTL(12, struct kd_allocator)
#define KD_GET_TABLES KD_IOCTL(13, struct kd_tables)
#define KD_GET_SEAL KD_IOCTL(14, struct kd_name)
#define KD_GET_CREDS KD_IOCTL(15, struct kd_creds)
#define KD_GET_PROGRAM KD_IOCTL(16, struct kd_program_state)
#define KD_GET_VIEW_RECORD KD_IOCTL(17, struct kd_view_record)
#define KD_GET_SUMMARY KD_IOCTL(18, struct kd_summary)
