/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The kernel's types and functions that the monitor uses. Layouts come from the image's BTF,
 * through facts.h. Symbols are bound when the module is built, whether or not the kernel exports
 * them. Unexported functions may have no endbr64, so never call one through a pointer.
 */
#pragma once

#include "facts.h"

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long u64;
typedef unsigned long ulong;
typedef int s32;
typedef _Bool bool;

#define true 1
#define false 0
#define NULL ((void *)0)
#define offsetof __builtin_offsetof
#define __unused __attribute__((unused))
#define __printf(format, first) __attribute__((__format__(printf, format, first)))
#define __core_writes __attribute__((section(".data..core")))
#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define READ_ONCE(x) __atomic_load_n(&(x), __ATOMIC_RELAXED)
#define WRITE_ONCE(x, value) __atomic_store_n(&(x), value, __ATOMIC_RELAXED)
#define load_acquire(x) __atomic_load_n(&(x), __ATOMIC_ACQUIRE)
#define store_release(x, value) __atomic_store_n(&(x), value, __ATOMIC_RELEASE)
#define atomic_add(x, value) __atomic_add_fetch(&(x), value, __ATOMIC_SEQ_CST)
#define barrier() asm volatile("" : : : "memory")
#define kd_for_each(item, start, end) for (typeof(*(start)) *item = (start); item < (end); item++)

#define EPERM 1
#define ENOENT 2
#define EIO 5
#define EAGAIN 11
#define ENOMEM 12
#define EFAULT 14
#define EBUSY 16
#define ENODEV 19
#define EINVAL 22
#define ENOTTY 25
#define EROFS 30
#define EALREADY 114
#define EINPROGRESS 115
#define LAST_ERRNO 4095
#define SIGKILL 9
#define CAP_SYS_MODULE 16
#define KERN_ERR "\0013kofferdam: "
#define KERN_NOTICE "\0015kofferdam: "

#define PAGE_SIZE 4096UL
#define PAGE_MASK (~(PAGE_SIZE - 1))
#define PAGE_ALIGN(address) (((ulong)(address) + PAGE_SIZE - 1) & PAGE_MASK)
#define PTE_PRESENT (1UL << 0)
#define PTE_WRITABLE (1UL << 1)
#define PTE_USER (1UL << 2)
#define PTE_LARGE (1UL << 7)
#define PTE_FRAME (((1UL << 52) - 1) & PAGE_MASK)
#define PTE_KEY_SHIFT 59
#define PTE_KEY_MASK (15UL << PTE_KEY_SHIFT)
#define PTE_NX (1UL << 63)
/* The trampoline that starts other CPUs is executable, in the direct map of low memory. */
#define LOW_MEMORY (1UL << 20)
#define START_KERNEL_MAP 0xffffffff80000000UL
/* Modules, BPF programs and trampolines lie between the image and the fixmap. */
#define MODULES_END 0xffffffffff000000UL

/* A kernel structure is a union of its bytes and of the members that we use, at their offsets. */
#define BYTES(size) char bytes[size] __attribute__((aligned(8)))
#define MEMBER(parent, name, type)                                               \
	struct __attribute__((packed)) {                                         \
		char before_##name[OFFSET__##parent##__##name];                  \
		typeof(type) name __attribute__((aligned(__alignof__(type))));   \
		_Static_assert(sizeof(type) == SIZE__##parent##__##name, #name); \
	}

struct list_head {
	struct list_head *next, *prev;
};

static inline void list_init(struct list_head *head)
{
	head->next = head->prev = head;
}

static inline bool list_empty(const struct list_head *head)
{
	return head->next == head;
}

static inline void list_add(struct list_head *link, struct list_head *head)
{
	link->next = head->next;
	link->prev = head;
	head->next->prev = link;
	head->next = link;
}

static inline void list_del(struct list_head *link)
{
	link->prev->next = link->next;
	link->next->prev = link->prev;
}

#define kd_list_for_each(item, type, head, member)                                 \
	for (type *item = (type *)((char *)(head)->next - offsetof(type, member)); \
	     &item->member != (head);                                              \
	     item = (type *)((char *)item->member.next - offsetof(type, member)))

/* Fixed by the architecture's user-visible ABI. */
struct pt_regs {
	ulong r15, r14, r13, r12, bp, bx, r11, r10, r9, r8, ax, cx, dx, si, di;
	ulong orig_ax, ip, cs, flags, sp, ss;
};
_Static_assert(offsetof(struct pt_regs, flags) == OFFSET__pt_regs__flags, "pt_regs");

#define X86_EFLAGS_ZF 0x040UL
#define X86_EFLAGS_TF 0x100UL
#define X86_EFLAGS_IF 0x200UL

struct descriptor_table {
	u16 limit;
	const void *base;
} __attribute__((packed));

struct elf_symbol {
	u32 name;
	u8 info, other;
	u16 section;
	u64 value, size;
};

union mod_kallsyms {
	MEMBER(mod_kallsyms, symtab, struct elf_symbol *);
	MEMBER(mod_kallsyms, num_symtab, u32);
	MEMBER(mod_kallsyms, strtab, char *);
};

union module {
	BYTES(SIZE__module);
	MEMBER(module, state, u32);
	MEMBER(module, list, struct list_head);
	MEMBER(module, name, char[SIZE__module__name]);
#if HAS__klp_enable_patch
	MEMBER(module, klp, bool);
#endif
	MEMBER(module, kallsyms, union mod_kallsyms *);
	MEMBER(module, target_list, struct list_head);
};

static inline bool is_livepatch(const union module *module __unused)
{
#if HAS__klp_enable_patch
	return module->klp;
#else
	return false;
#endif
}

union module_use {
	MEMBER(module_use, target_list, struct list_head);
	MEMBER(module_use, target, union module *);
};

union task_struct {
	BYTES(SIZE__task_struct);
	MEMBER(task_struct, tasks, struct list_head);
	MEMBER(task_struct, thread_node, struct list_head);
	MEMBER(task_struct, signal, const char *);
	MEMBER(task_struct, flags, u32);
	MEMBER(task_struct, pid, int);
	MEMBER(task_struct, tgid, int);
	MEMBER(task_struct, comm, char[16]);
#if OPTIONAL_SIZE__task_struct__softirq_disable_cnt
	MEMBER(task_struct, softirq_disable_cnt, int);
#endif
#if OPTIONAL_SIZE__task_struct__rcu_read_lock_nesting
	MEMBER(task_struct, rcu_read_lock_nesting, int);
#endif
};

#define PF_MEMALLOC 0x00000800
#define PF_MEMALLOC_NOIO 0x00080000
#define PF_KTHREAD 0x00200000
/* Bits of the preemption count. PREEMPT_NOT_TASK: in an NMI, an interrupt or a running softirq. */
#define PREEMPT_NEED_RESCHED 0x80000000
#define PREEMPT_SOFTIRQ 0x100
#define PREEMPT_NMI (0xf0u * KD_HARDIRQ_OFFSET & ~PREEMPT_NEED_RESCHED)
#define PREEMPT_NOT_TASK (PREEMPT_NMI | 0xf * KD_HARDIRQ_OFFSET | PREEMPT_SOFTIRQ)

union stack_info {
	BYTES(SIZE__stack_info);
	MEMBER(stack_info, type, u32);
	MEMBER(stack_info, begin, ulong);
	MEMBER(stack_info, end, ulong);
	MEMBER(stack_info, next_sp, ulong);
};

union mutex {
	BYTES(SIZE__mutex);
};

union irq_work {
	BYTES(SIZE__irq_work);
	MEMBER(irq_work, func, void (*)(union irq_work *));
};

#define IRQ_WORK_HARD_IRQ 0x08

/* The work will run in hard interrupt context, even on a real-time kernel. */
static inline void init_hard_irq_work(union irq_work *work, void (*function)(union irq_work *))
{
	work->func = function;
	*(u32 *)(work->bytes + OFFSET__irq_work__node__u_flags) = IRQ_WORK_HARD_IRQ;
}

union notifier_block {
	BYTES(SIZE__notifier_block);
	MEMBER(notifier_block, notifier_call, int (*)(union notifier_block *, ulong, void *));
	MEMBER(notifier_block, priority, int);
};

#define NOTIFY_DONE 0
#define notifier_from_errno(error) (0x8000 | (1 - (error)))

union proc_ops {
	BYTES(SIZE__proc_ops);
	MEMBER(proc_ops, proc_ioctl, long (*)(void *, u32, void *));
	MEMBER(proc_ops, proc_lseek, long (*)(void *, long, int));
};

union ftrace_ops {
	BYTES(SIZE__ftrace_ops);
	MEMBER(ftrace_ops, func, void (*)(ulong, ulong, union ftrace_ops *, struct pt_regs *));
	MEMBER(ftrace_ops, next, union ftrace_ops *);
	MEMBER(ftrace_ops, flags, ulong);
	MEMBER(ftrace_ops, trampoline, ulong);
	MEMBER(ftrace_ops, trampoline_size, ulong);
	MEMBER(ftrace_ops, list, struct list_head);
};

static inline union task_struct *current_task(void)
{
	union task_struct *task;

	asm("mov %%gs:" KD_CURRENT_TASK "(%%rip), %0" : "=r"(task));
	return task;
}

static inline u32 preempt_count(void)
{
	u32 count;

	asm volatile("mov %%gs:" KD_PREEMPT_COUNT "(%%rip), %0" : "=r"(count));
	return count;
}

static inline u32 cpu_number(void)
{
	u32 number;

	asm volatile("mov %%gs:" KD_CPU_NUMBER "(%%rip), %0" : "=r"(number));
	return number;
}

static inline bool is_error(const void *pointer)
{
	return (ulong)pointer >= (ulong)-LAST_ERRNO;
}

static inline ulong hash_address(ulong address, u32 bits)
{
	return address * 0x61c8864680b583ebUL >> (64 - bits);
}

static inline ulong irq_save(void)
{
	ulong flags;

	asm volatile("pushf; pop %0; cli" : "=r"(flags) : : "memory");
	return flags;
}

static inline void irq_restore(ulong flags)
{
	if (flags & X86_EFLAGS_IF)
		asm volatile("sti" : : : "memory");
}

/* Needs interrupts off. To unlock, store false. */
static inline void kd_spin_lock(bool *locked)
{
	while (__atomic_exchange_n(locked, true, __ATOMIC_ACQUIRE))
		while (READ_ONCE(*locked))
			asm volatile("pause");
}

/* The current task's user registers. A kernel that can use FRED leaves room above them. */
static inline struct pt_regs *kd_user_regs(void)
{
	char *stack = *(char **)(current_task()->bytes + OFFSET__task_struct__stack);

	return (struct pt_regs *)(stack + KD_THREAD_SIZE - 16 * HAS__fred_entry_from_user) - 1;
}

static inline void kd_yield(void)
{
#if HAS____cond_resched
	int __cond_resched(void);

	__cond_resched();
#endif
}

static inline bool within(ulong address, const void *start, const void *end)
{
	return address - (ulong)start < (ulong)end - (ulong)start;
}

extern char _stext[], _etext[], _end[], __entry_text_start[], __entry_text_end[], __start_notes[];
extern char gdt_page[];
extern ulong __per_cpu_offset[], __cpu_possible_mask[], __cpu_online_mask[], page_offset_base;
extern u32 nr_cpu_ids;
extern union module __this_module;
extern struct list_head modules;
extern union mutex module_mutex, text_mutex, ftrace_lock, kprobe_mutex;

static inline bool in_kernel_text(ulong address)
{
	return within(address, _stext, _etext);
}

static inline bool in_entry_text(ulong address)
{
#if HAS__asm_call_on_stack
	/* asm_call_on_stack lies in entry text, but ordinary code runs softirqs through it. */
	extern char asm_call_on_stack[];

	if (within(address, asm_call_on_stack, asm_call_on_stack + KD_STACK_CALL_SIZE))
		return false;
#endif
	return within(address, __entry_text_start, __entry_text_end);
}

/* Is the address in kthread(), which calls a kernel thread's function and then exits? */
static inline bool in_thread_start(ulong address)
{
#define IS_WITHIN(start, end) within(address, start, end)
	return KD_KTHREAD(IS_WITHIN);
}

static inline bool in_module_area(ulong address)
{
	return address >= PAGE_ALIGN(_end) && address < MODULES_END;
}

__printf(1, 2) int _printk(const char *format, ...);
__printf(3, 4) int snprintf(char *buffer, ulong size, const char *format, ...);
__printf(1, 2) void panic(const char *format, ...);
int __printk_ratelimit(const char *function);
void *memcpy(void *to, const void *from, ulong size);
void *memset(void *to, int byte, ulong size);
int memcmp(const void *a, const void *b, ulong size);
ulong strnlen(const char *text, ulong most);
void *memchr_inv(const void *start, int byte, ulong size);
int strcmp(const char *a, const char *b);
int strncmp(const char *a, const char *b, ulong size);
ulong strlen(const char *text);
u32 crc32_le(u32 crc, const void *data, ulong size);
long copy_from_kernel_nofault(void *to, const void *from, ulong size);
ulong _copy_from_user(void *to, const void *from, ulong size);
ulong _copy_to_user(void *to, const void *from, ulong size);

void __mutex_init(union mutex *lock, const char *name, void *key);
void mutex_lock(union mutex *lock);
void mutex_unlock(union mutex *lock);
void synchronize_rcu(void);
void msleep(u32 milliseconds);
ulong msleep_interruptible(u32 milliseconds);
u64 ktime_get_real_fast_ns(void);

/* A kernel that never preempts lacks these; there, any grace period waits for all code. */
#if HAS__preempt_schedule
void __rcu_read_lock(void);
void __rcu_read_unlock(void);
void synchronize_rcu_tasks(void);
#else
#define __rcu_read_lock() barrier()
#define __rcu_read_unlock() barrier()
#define synchronize_rcu_tasks synchronize_rcu
#endif

static inline bool kd_tracks_call_depth(void)
{
#if HAS__thunks_initialized
	extern const bool thunks_initialized;

	return thunks_initialized;
#else
	return false;
#endif
}

void *get_cpu_entry_area(int cpu);
void cpus_read_lock(void);
void cpus_read_unlock(void);
int stop_machine_cpuslocked(int (*function)(void *), void *data, const ulong *cpus);
void on_each_cpu_cond_mask(bool (*condition)(int, void *), void (*function)(void *), void *data,
			   bool wait, const ulong *cpus);
void kick_all_cpus_sync(void);
void cr4_update_irqsoff(ulong set, ulong clear);
void *text_poke(void *address, const void *bytes, ulong size);
void text_poke_bp(void *address, const void *bytes, ulong size, const void *emulate);
u64 *lookup_address(ulong address, u32 *level);
void arch_stack_walk(bool (*consume)(void *, ulong), void *cookie, union task_struct *task,
		     struct pt_regs *regs);

int register_module_notifier(union notifier_block *block);
int unregister_module_notifier(union notifier_block *block);
ulong module_kallsyms_lookup_name(const char *name);
int kallsyms_lookup_size_offset(ulong address, ulong *size, ulong *offset);
#if HAS__is_bpf_text_address
bool is_bpf_text_address(ulong address);
#else
#define is_bpf_text_address(address) ((void)(address), false)
#endif
bool is_ftrace_trampoline(ulong address);
int register_ftrace_function(union ftrace_ops *ops);
void ftrace_free_filter(union ftrace_ops *ops);
int ftrace_set_filter_ips(union ftrace_ops *ops, ulong *sites, u32 count, int remove, int reset);
int stack_trace_save_tsk_reliable(union task_struct *task, ulong *entries, u32 size);
int jump_label_text_reserved(const void *first, const void *last);
union module *__module_address(ulong address);
bool try_module_get(union module *module);
void module_put(union module *module);

bool capable(int capability);
void *proc_create(const char *name, u16 mode, void *parent, const union proc_ops *ops);
void proc_remove(void *entry);
bool irq_work_queue(union irq_work *work);
void irq_work_sync(union irq_work *work);
int wake_up_process(union task_struct *task);
int send_sig(int signal, union task_struct *task, int from_kernel);
union task_struct *find_task_by_pid_ns(int pid, void *namespace);

/* Kernel functions whose call sites the gatekeeper redirects to its hooks. */
void *__switch_to_asm(void *previous, void *next);
void arch_ftrace_update_trampoline(union ftrace_ops *ops);
int change_page_attr_set_clr(ulong *address, int pages, u64 set, u64 clear, int force_split,
			     int flags, void *page_array);
void cr4_init(void);
void ftrace_replace_code(int flags);
int get_stack_info(ulong address, union task_struct *task, union stack_info *info, ulong *visited);
void *remove_vm_area(const void *address);
