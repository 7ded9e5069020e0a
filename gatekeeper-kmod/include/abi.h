/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/* What the gatekeeper and kofferdam-ctl say to each other, through ioctls on /proc/kofferdam. */
#pragma once

#define KD_PROC_NAME "kofferdam"
#define KD_NAME_SIZE 56
#define KD_TEXT_SIZE 128
#define KD_CALL_NAME_SIZE 32
#define KD_REFUSAL_SIZE 256
#define KD_STACK_SIZE 1024
/* 32 hex digits, and room for their end. */
#define KD_IDENTITY_SIZE 40
#define KD_REGISTER_ARGUMENTS 6
/* Repeats are added to an event for this long after it. */
#define KD_FOLD_NANOSECONDS 1000000000UL
/* A policy module hands its table over and fails with this, ECANCELED, so that it never stays. */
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
	/* A policy's rules; `target` is the function, and `address` the value that was refused. */
	KD_ARGUMENT,
	KD_RETURN,
	KD_BLOCK,
	/* A check whose pointer could not be read; `address` is that pointer. */
	KD_UNREADABLE,
	/* An entry of a compartment in quarantine. */
	KD_ENTRY,
	/* A strict compartment would give the callee in `subject` a pointer to the target. */
	KD_POINTER,
	/*
	 * The program in `owner`, in the system call in `subject`: has entered a function outside
	 * its view; or while hardened has come to one, or was to return, by no way that the code
	 * has.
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
	/* Not a violation: the access is doubtful, and has been carried out. */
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
	/* Its module is not loaded. */
	KD_WAITING,
	KD_IN_FORCE,
	/* Its module is another build, or its hook has been taken out. */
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
	KD_USER_TABLES,
};

/*
 * Apply, change what is applied, or revert. All or nothing. A revert fails with EINPROGRESS if
 * protection is off but tasks are still inside gates, or hooks are stuck; ask again later.
 */
struct kd_request {
	unsigned int mode;
	unsigned int gates_only;
	/* Count each gate's use, as audit mode does anyway. */
	unsigned int profile;
	/* How long to wait for a task that is in the way. */
	unsigned int milliseconds;
	/* The one in force, or the one that a policy module has last handed over. */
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
	/* Writes beside a sealed variable, and to a sealed table, that the monitor has carried out.
	 */
	unsigned long neighbour_writes, table_writes;
	/* Keys that have been lent to tenants, and the writes that those made while they had none.
	 */
	unsigned long key_loans, evicted_writes;
	unsigned long violations;
	/* Doubtful accesses that have faulted and been carried out, and the sites that made them.
	 */
	unsigned long doubtful_accesses, doubtful_sites;
	/* Pages that have lost their key, since doubtful writes or reads of code kept hitting them.
	 */
	unsigned long opened_data_pages, opened_code_pages;
	unsigned long events;
	/* Events that were overwritten before anyone had read them. */
	unsigned long dropped;
	/* Entries and checked functions whose hook has been taken out by something else. */
	unsigned long lost_hooks;
	/* Calls that kprobes let past a rule. */
	unsigned long unjudged_calls;
	/* With protection off: hooks that ftrace cannot take out; */
	unsigned int stuck_hooks;
	/* and tasks that have yet to return through a gate, and the first. */
	unsigned int lingering;
	char lingering_task[KD_NAME_SIZE];
	unsigned int gates_only;
	unsigned int profile;
	unsigned int locked;
	unsigned int refuses_sensitive;
	unsigned int outside_refuses_doubtful;
	/* Strict compartments are believed when a stack trace blames a tracer. */
	unsigned int traced;
	/* With page-table isolation, the pages of the entry code have no key. */
	unsigned int has_pti;
	/* A kernel is loaded for kexec or kdump, and its last step is in a page that is not ours.
	 */
	unsigned int has_kexec_page;
	unsigned int seals_tables;
	/* The kernel has inlined the function by which vmap would be given keys. */
	unsigned int lacks_vmap_hook;
	/* For views. Functions with no ftrace site are in neither count. */
	unsigned int checked_functions, unchecked_functions, checked_returns;
	char policy[KD_IDENTITY_SIZE];
};

/* What the checker finds, and the unused part of the pool. Fails with ENOENT without keys. */
struct kd_tables {
	unsigned long checked, unkeyed, pool_bytes;
};

/* The same for sealed credentials. Fails with ENOENT if they are not. */
struct kd_creds {
	/* Tasks, those whose cred has no key, and creds from before apply. */
	unsigned long tasks, unkeyed, adopted, pool_bytes;
	/* How often the key was opened for them, and how often a write to one has faulted. */
	unsigned long openings, faults;
};

/* Ask for the isolated module with this index. */
struct kd_module {
	unsigned int index;
	unsigned int key;
	unsigned int presence;
	/* Its compartment's: its number, those of the others that may write it, and so on. */
	unsigned int number;
	unsigned int writers[32], writer_count;
	/* It has no key of its own, and `key` is the one that it has just now. */
	unsigned int is_vkey;
	unsigned int private_heap;
	unsigned int refuses_doubtful;
	unsigned long pool_bytes;
	/* At the strict level: the key of what it shares, and whether the rest can be read. */
	unsigned int open_key, is_hidden, stacks;
	/* For each of its keys, a bit for each other compartment that has it too. */
	unsigned short sharers[16];
	unsigned int response;
	unsigned int quarantined;
	/* It has a can_call. */
	unsigned int restricted;
	/* The module's own. */
	unsigned int denied_calls;
	unsigned int entries;
	/* Entries that a quarantine makes fail. */
	unsigned int failing_entries;
	/* If it is attached: tasks that were inside before, and so have the core's rights; */
	unsigned int tasks_inside;
	/* entries with no ftrace site, which run with their caller's rights; */
	unsigned int unhooked_entries;
	/* and static calls, which have no gate. */
	unsigned int ungated_calls;
	/* It is some functions of vmlinux, and counts as attached. */
	unsigned int is_built_in;
	char name[KD_NAME_SIZE];
	char compartment[KD_NAME_SIZE];
	/* The first of the tasks inside. */
	char task_inside[KD_NAME_SIZE];
};

/* Ask for the check or block with this index. A rule for two functions counts as two. */
struct kd_rule {
	unsigned int index;
	/* KD_ARGUMENT, KD_RETURN or KD_BLOCK */
	unsigned int access;
	unsigned int state;
	unsigned int line;
	/* Calls that have failed it; and those that it has judged in an audit or a profile. */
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
	/* It gives per-CPU data, or part of a structure of the kernel's. */
	unsigned int is_apart;
	/* What it gives is proved never to leave the compartment, so no other may write it. */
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
	/* Those that its profile has. */
	unsigned int system_calls;
	char name[KD_NAME_SIZE];
};

enum kd_view_record_kind {
	/* The program has entered the function `name` in a system call. */
	KD_VIEW_RECORD_REACH,
	/* The module `name` has called the kernel for it. */
	KD_VIEW_RECORD_MODULE,
	/* How often any task has entered the function. */
	KD_VIEW_RECORD_CALLS,
	/* There was no room for some of the first two. */
	KD_VIEW_RECORD_FULL,
};

/* Ask for the first thing that an audit has seen of programs, from `index` on. */
struct kd_view_record {
	unsigned int index, kind;
	unsigned long count;
	char program[KD_NAME_SIZE], call[KD_CALL_NAME_SIZE], name[KD_TEXT_SIZE];
};

enum kd_seen {
	/* The module called the import `name`. */
	KD_SEEN_CALL,
	/* It called, through a pointer, into the compartment `name`, or the core. */
	KD_SEEN_POINTER_CALL,
	/* It was entered at the function `name`. */
	KD_SEEN_ENTRY,
	/* At the strict level: its function `name` wrote the core's memory with no grant; */
	KD_SEEN_WRITE,
	/* the core used what that allocated, or if it is * the module's static data; */
	KD_SEEN_SHARED,
	/* it gave the import `name` a pointer into protected memory. */
	KD_SEEN_POINTER,
	/* One of that function's own stores faulted, with a grant or without. */
	KD_SEEN_STORE,
	/* Like KD_SEEN_SHARED, but by the compartment that `cache` names. */
	KD_SEEN_SHARER,
	/* It was entered by a caller with the rights of the compartment `name`, or the core's. */
	KD_SEEN_CROSSING,
	/* Only `count` is set: so many observations found no room in their table. */
	KD_SEEN_LOST,
};

/* Ask for the first thing that an audit or a profile has seen, from `index` on. */
struct kd_observation {
	unsigned int index;
	unsigned int kind;
	unsigned long count;
	/* Of those: the calls whose callee was raised, or the entries that came by the gate. */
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
