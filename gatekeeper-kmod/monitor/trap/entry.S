/* SPDX-License-Identifier: GPL-2.0 */
/* What patched calls and gates enter, and the table of the patched calls. */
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
 * Handlers of interrupts and exceptions. At their calls in the entry text, GS, CR3 and NMI
 * nesting are settled and interrupts are off. The frame is a struct kd_trap. It stays on the
 * task's stack if the handler schedules, so the saved rights follow the task.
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

/* Core code that is interrupted needs no PKRS write, and is left no frame of ours. */
.macro trap_plain handler, kind=KD_TRAP_PLAIN
	cmpq	$KD_RIGHTS_CORE, WORD
	je	\handler
	wrap	\handler, \kind
.endm

/* These have work to do whatever the rights, unless they come from user mode. */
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
	call	kd_mend_gs
	mov	$traps, %r8d
	testb	$KD_IS_STRICT, WORD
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

/* A task with the core's rights sleeps with no frame of ours, so that we can be unloaded. */
function kd_hook___switch_to_asm
	cmpl	$KD_RIGHTS_CORE, WORD
	je	__switch_to_asm
	jmp	kd_switch_task
end kd_hook___switch_to_asm

/* It never returns, so it must be left no frame of ours. */
function kd_hook_cpu_startup_entry
	push	%rdi
	call	kd_cpu_started
	pop	%rdi
	jmp	cpu_startup_entry
end kd_hook_cpu_startup_entry

/* Gates change to the rights in %eax, which may be a compartment's, a reader's or the core's. */
global_function kofferdam_switch
#if KD_STRICT
	/* A strict compartment has come to another's gate, and not through one of its own. */
	testb	$KD_IS_STRICT, WORD
	jnz	kd_switch_abused
#endif
	test	$2 << (2 * KD_KEY_MONITOR), %eax
	jnz	kd_switch
	/* A rights word from before protection was on: the caller is the core. */
	mov	$KD_RIGHTS_CORE, %eax
	jmp	kd_switch
end kofferdam_switch

/* Change from any rights to those in %eax, by way of the core's. Clobbers only the flags. */
global_function kd_switch
	cmpl	$KD_RIGHTS_CORE, kofferdam_core(%rip)
	jne	3f
	cmp	%eax, WORD
	je	3f
	push	%rcx
	push	%rdx
	mov	$MSR_PKRS, %ecx
	xor	%edx, %edx
	cmpl	$KD_RIGHTS_CORE, WORD
	je	1f
	push	%rax
	mov	$KD_RIGHTS_CORE, %eax
	wrmsr
	cmp	$MSR_PKRS, %ecx
	jne	5f
	cmp	$KD_RIGHTS_CORE, %eax
	jne	5f
	check_gs raised
	if_confined 5f
4:	movl	$KD_RIGHTS_CORE, WORD
	incq	CPU(KD_CPU_WRITES)
	pop	%rax
	cmp	$KD_RIGHTS_CORE, %eax
	je	2f
#if KD_STRICT
	mov	$MSR_PKRS, %ecx
	xor	%edx, %edx
#endif
1:	incq	CPU(KD_CPU_WRITES)
	mov	%eax, WORD
#if KD_TENANTS
	test	$KD_IS_TENANT, %eax
	jnz	7f
#endif
	wrmsr
	cmp	$MSR_PKRS, %ecx
	jne	6f
	cmp	%eax, WORD
	jne	6f
#if KD_STRICT
	check_gs lowered
	mov	WORD, %eax
#endif
2:	pop	%rdx
	pop	%rcx
3:	return
5:	abused	4b
6:	abused	2b
	look_again raised
	look_again lowered
#if KD_TENANTS
	/* As in lower_tenant, in gates.S. */
7:	shr	$KD_TENANT_SHIFT, %eax
	cmpb	$0xff, kofferdam_tenants + KD_TENANT_USES(, %rax, KD_TENANT_SIZE)
	je	8f
	incb	kofferdam_tenants + KD_TENANT_USES(, %rax, KD_TENANT_SIZE)
8:	mov	kofferdam_tenants(, %rax, KD_TENANT_SIZE), %eax
	mov	$MSR_PKRS, %ecx
	xor	%edx, %edx
	wrmsr
	cmp	$MSR_PKRS, %ecx
	jne	6b
	mov	%eax, %ecx
	mov	WORD, %eax
	test	$KD_IS_TENANT, %eax
	jz	6b
	shr	$KD_TENANT_SHIFT, %eax
	cmp	%ecx, kofferdam_tenants(, %rax, KD_TENANT_SIZE)
	jne	8b
	check_gs lent
	mov	WORD, %eax
	jmp	2b
	look_again lent
#endif
end kd_switch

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

/* Takes NMIs while the entry text is being patched. GS is the kernel's: all CPUs are stopped. */
global_function kd_parked_nmi
	endbr64
	movb	$1, CPU(KD_CPU_NMI_PENDING)
	iretq
end kd_parked_nmi
