/* SPDX-License-Identifier: GPL-2.0 */
/* The targets of the kernel's patched calls and of indirect gates, and the table of those calls. */
#include "pks/pkrs.h"

/* struct kd_site */
.macro site call, original, replacement
	.pushsection .rodata.sites, "a"
	.quad	\call, \original, \replacement
	.popsection
.endm

	.section .rodata.sites, "a"
object kd_sites

	.section .rodata.kinds, "a"
object kd_trap_kinds

	.text

/*
 * Wrap a handler of interrupts or exceptions. At its call in the entry text, GS, CR3 and NMI
 * nesting are settled and interrupts are off. The frame is a struct kd_trap. It stays on the task's
 * stack if the handler schedules, so the saved rights follow the task.
 */
.macro wrap handler, kind
	push	%rsi
	push	%rdi
	sub	$KD_TRAP_FRAME_SIZE - 16, %rsp
	mov	%rsp, %rdi
	mov	$\kind, %esi
	call	kd_trap_enter
	test	%al, %al
	jz	9f
	mov	KD_TRAP_FRAME_SIZE - 16(%rsp), %rdi
	mov	KD_TRAP_FRAME_SIZE - 8(%rsp), %rsi
	call	\handler
9:	mov	%rsp, %rdi
	call	kd_trap_leave
	add	$KD_TRAP_FRAME_SIZE, %rsp
	return
.endm

/* Interrupted core code needs no PKRS write, so jump to the handler and leave no frame of ours. */
.macro trap_plain handler, kind=KD_TRAP_PLAIN
	cmpq	$KD_RIGHTS_CORE, CUR_DOMAIN
	je	\handler
	wrap	\handler, \kind
.endm

/* For traps that the monitor must see whatever the rights, unless they come from user mode. */
.macro wrap_in_kernel handler, kind
	testb	$3, OFFSET__pt_regs__cs(%rdi)
	jnz	\handler
	wrap	\handler, \kind
.endm

.macro trap_unmaskable handler
	wrap_in_kernel \handler, KD_TRAP_UNMASKABLE
.endm

.macro trap_reader handler
	wrap_in_kernel \handler, KD_TRAP_READER
.endm

.macro trap_invalid_op handler
	wrap_in_kernel \handler, KD_TRAP_INVALID_OP
.endm

.macro trap_debug handler
	wrap_in_kernel \handler, KD_TRAP_DEBUG
.endm

.macro trap_page_fault handler
	test	$PF_KEY, %esi
	jz	1f
	mov	%cr2, %rax
	test	%rax, %rax
	jns	1f
	testb	$3, OFFSET__pt_regs__cs(%rdi)
	jnz	2f
	wrap	\handler, KD_TRAP_PAGE_FAULT
	/*
	 * The CPU may report the key when user code touches a kernel page. The kernel would warn,
	 * and the signal would tell the program where the kernel's code is.
	 */
2:	and	$~PF_KEY, %esi
1:	trap_plain "\handler", KD_TRAP_BAD_PAGE
.endm

	.set	traps, 0
.macro trap_site call, handler, kind, number
function kd_trap_\kind\()_\@
#if KD_STRICT
	testb	$3, OFFSET__pt_regs__cs(%rdi)
	jnz	8f
	call	kd_restore_gs
	mov	$traps, %r8d
	testb	$KD_IS_STRICT, CUR_DOMAIN
	jnz	kd_strict_wrap
8:
#endif
	trap_\kind "\handler"
end kd_trap_\kind\()_\@
	site	"\call", "\handler", kd_trap_\kind\()_\@
	.pushsection .rodata.kinds
	.byte	\number
	.popsection
	.set	traps, traps + 1
.endm

#define TRAP_SITE(call, handler, kind, number) trap_site QUOTE(call), QUOTE(handler), kind, number;
#define HOOK_SITE(call, function, hook) site QUOTE(call), QUOTE(function), kd_hook_##hook;
	KD_TRAP_SITES(TRAP_SITE)
	KD_HOOK_SITES(HOOK_SITE)
#define SYSTEM_CALL_SITE(call, handler, kind, number) \
	site QUOTE(call), QUOTE(handler), kd_system_call_##number;
	KD_SYSTEM_CALL_SITES(SYSTEM_CALL_SITE)

	.section .rodata.sites
end_object kd_sites

	.text

#if KD_PKS
/* A task with the core's rights sleeps with no frame of ours, so that we can be unloaded. */
function kd_hook___switch_to_asm
	cmpl	$KD_RIGHTS_CORE, CUR_DOMAIN
	je	__switch_to_asm
	jmp	kd_switch_task
end kd_hook___switch_to_asm

/* cpu_startup_entry() never returns, so leave no frame of ours under it. */
function kd_hook_cpu_startup_entry
	push	%rdi
	call	kd_cpu_started
	pop	%rdi
	jmp	cpu_startup_entry
end kd_hook_cpu_startup_entry
#endif

/*
 * An indirect gate has pushed its target; replace it with a verdict. Runs with the compartment's
 * rights, and keeps every register.
 */
global_function kofferdam_sort_call
	.irp	register, rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11
	push	%\register
	.endr
	mov	10 * 8(%rsp), %rdi
	call	kd_sort_call
	cmp	$KD_VERDICT_REFUSED, %eax
	jne	1f
	/* Reporting needs the monitor's rights, and the only way to those is a key fault. */
	mov	10 * 8(%rsp), %rdi
	mov	$KD_VERDICT_BORROW, %eax
	.globl	kd_call_trap, kd_call_trap_end
kd_call_trap:
	mov	%rdi, kd_call_bait(%rip)
kd_call_trap_end:
1:	mov	%eax, %eax
	mov	%rax, 10 * 8(%rsp)
	.irp	register, r11, r10, r9, r8, rdi, rsi, rdx, rcx, rax
	pop	%\register
	.endr
	return
end kofferdam_sort_call

	.local	kd_call_bait
	.comm	kd_call_bait, 8, 8
