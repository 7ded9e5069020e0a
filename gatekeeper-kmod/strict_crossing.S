/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What strict gates call, to change rights and stacks together. The gate has made a frame on %rbp.
 *
 * Each write of PKRS may be jumped to with any registers, so nothing from before it is believed
 * after it: where to go on, and on which stack, comes from the rights word and from our tables.
 * The word is set before rights are lowered and after they are raised. While it is strict, an
 * interrupt's handler runs below the activation.
 */
#include "asm.h"
#include "cpu.h"
#include "strict.h"

#define STACK_INDEX CPU(KD_CPU_WORD + KD_WORD_STACK_SHIFT / 8)
#define CPU_NUMBER_MASK 0xfff

.macro routine name
global_function \name
	unwind_hint framed
.endm

.macro own_area
	lsl	cpu_selector(%rip), %ecx
	and	$CPU_NUMBER_MASK, %ecx
.endm

/* Write %eax, which must be `rights`, and check %gs. Clobbers %rax, %rcx and %rdx. */
.macro change_rights name, rights
	mov	$MSR_PKRS, %ecx
	xor	%edx, %edx
	wrmsr
	cmp	$MSR_PKRS, %ecx
	jne	kd_gate_abused
	cmp	\rights, %eax
	jne	kd_gate_abused
.L\name\()_look:
	own_area
	rdgsbase %rax
	cmp	__per_cpu_offset(, %rcx, 8), %rax
	jne	.L\name\()_differs
.endm

/* The task may have moved to another CPU between the two reads, though hardly three times. */
.macro look_again name
.L\name\()_differs:
	inc	%edx
	cmp	$3, %edx
	jb	.L\name\()_look
	jmp	kd_gs_abused
.endm

.macro raise name
	mov	$KD_RIGHTS_CORE, %eax
	change_rights \name, $KD_RIGHTS_CORE
.endm

	.section .rodata
/* The limit of this segment is the CPU's number. Not every emulator has rdpid. */
cpu_selector:
	.long	0x7b

	.text

/* %r10 numbers the compartment. Comes back on a private stack, with the compartment's rights. */
routine kofferdam_enter
	.irp	register, rbx, r12, r13, r14, r15
	push	%\register
	.endr
	pushfq
	pushq	WORD
	mov	kd_strict_core(%rip), %eax
	cmp	%eax, WORD
	jne	4f
1:	xor	%eax, %eax
	xchg	%rax, %gs:gdt_page + KD_CPU_OFFSET + KD_CPU_SPARES(, %r10, 8)
	test	%rax, %rax
	jz	5f
2:	push	%rax
	mov	%rsp, KD_STACK_ACTIVATION(%rax)
	mov	KD_STACK_TOP(%rax), %r10
	mov	KD_STACK_WORD(%rax), %rax
	mov	%rax, WORD
	mov	%r10, %rsp
	mov	%rcx, %r10
	mov	%rdx, %r11
	change_rights enter, WORD
	mov	%r10, %rcx
	mov	%r11, %rdx
3:	pushq	-8(%rbp)
	return
	/* The caller is another compartment, or protection is off. */
4:	mov	$KD_RIGHTS_CORE, %eax
	call	kofferdam_switch
	cmpl	$KD_RIGHTS_CORE, kd_strict_core(%rip)
	je	1b
5:	.irp	register, rdi, rsi, rdx, rcx, r8, r9
	push	%\register
	.endr
	mov	%r10, %rdi
	call	kd_stack_take
	.irp	register, r9, r8, rcx, rdx, rsi, rdi
	pop	%\register
	.endr
	test	%rax, %rax
	jnz	2b
	push	%rax
	jmp	3b
	look_again enter
end kofferdam_enter

/* The end of every entry gate. It counts the entry's write of PKRS too. */
routine kofferdam_leave
	mov	%rax, %r10
	mov	%rdx, %r11
	testb	$KD_IS_STRICT, WORD
	jz	4f
	raise	leave
	movzwl	STACK_INDEX, %eax
	mov	kd_stacks + KD_STACK_ACTIVATION(, %rax, 8), %rsp
	lea	KD_ACTIVATION_FRAME(%rsp), %rbp
	movq	$KD_RIGHTS_CORE, WORD
	addq	$2, CPU(KD_CPU_WRITES)
	pop	%rax
1:	mov	KD_STACK_SPARE(%rax), %rcx
	xchg	%rax, %gs:(%rcx)
	test	%rax, %rax
	jnz	5f
2:	pop	%rax
	cmp	$KD_RIGHTS_CORE, %eax
	jne	6f
3:	.set	at, 8
	.irp	register, r15, r14, r13, r12, rbx
	mov	at(%rsp), %\register
	.set	at, at + 8
	.endr
	mov	%r10, %rax
	mov	%r11, %rdx
	leave
	return
	/* It never had its own rights, or has lost them to a revert or by being abandoned. */
4:	lea	-KD_ACTIVATION_FRAME(%rbp), %rsp
	pop	%rax
	test	%rax, %rax
	jnz	1b
	jmp	2b
5:	push	%r10
	push	%r11
	mov	%rax, %rdi
	call	kd_stack_give
	pop	%r11
	pop	%r10
	jmp	2b
6:	call	kofferdam_switch
	jmp	3b
	look_again leave
end kofferdam_leave

/*
 * An exit gate has pushed its number. It goes on below the activation with the core's rights, and
 * with every register as it was, since some callees in assembly must keep them all.
 */
routine kofferdam_depart
	push	%rax
	push	%rcx
	push	%rdx
	raise	depart
	mov	32(%rsp), %edx
	cmp	$KD_EXITS, %edx
	jae	kd_gate_abused
	mov	WORD, %eax
	cmp	%eax, kd_departure_rights(, %rdx, 4)
	jne	kd_gate_abused
	movzwl	STACK_INDEX, %eax
	mov	kd_stacks + KD_STACK_ACTIVATION(, %rax, 8), %rsp
	movq	$KD_RIGHTS_CORE, WORD
	addq	$2, CPU(KD_CPU_WRITES)
	pushq	kd_departures(, %rdx, 8)
	mov	-24(%rbp), %rax
	mov	-32(%rbp), %rcx
	mov	-40(%rbp), %rdx
	return
	look_again depart
end kofferdam_depart

/* The end of every exit gate, with %rsp at the activation. The compartment has chosen %rbp. */
routine kofferdam_resume
	cmpl	$KD_RIGHTS_CORE, kd_strict_core(%rip)
	jne	1f
	push	%rax
	mov	8(%rsp), %rax
	popq	KD_STACK_KEPT(%rax)
	mov	%rcx, KD_STACK_KEPT + 8(%rax)
	mov	%rdx, KD_STACK_KEPT + 16(%rax)
	mov	KD_STACK_WORD(%rax), %rax
	mov	%rax, WORD
	mov	%rbp, %rsp
	change_rights resume, WORD
	movzwl	STACK_INDEX, %eax
	mov	kd_stacks + KD_STACK_KEPT + 16(, %rax, 8), %rdx
	mov	kd_stacks + KD_STACK_KEPT + 8(, %rax, 8), %rcx
	mov	kd_stacks + KD_STACK_KEPT(, %rax, 8), %rax
1:	leave
	return
	look_again resume
end kofferdam_resume

/* Put right what has been changed, and then have kd_strict_trap() abandon the call. */
routine kd_gs_abused
	cli
	own_area
	mov	__per_cpu_offset(, %rcx, 8), %rax
	wrgsbase %rax
	.globl	kd_gate_abused, kd_abuse_trap
kd_gate_abused:
	mov	WORD, %eax
	change_rights abused, WORD
kd_abuse_trap:
	ud2
	look_again abused
end kd_gs_abused

global_function kd_switch_abused
	push	%rbp
	mov	%rsp, %rbp
	jmp	kd_gate_abused
end kd_switch_abused

/* kd_trap_judge(), on the stack in %rcx. */
global_function kd_trap_judge_on
	push	%rbp
	mov	%rsp, %rbp
	mov	%rcx, %rsp
	call	kd_trap_judge
	leave
	return
end kd_trap_judge_on

/* In place of the kernel's. As one instruction, a granted copy takes one fault a page. */
global_function kofferdam_memcpy
	mov	%rdi, %rax
	mov	%rdx, %rcx
	rep movsb
	return
end kofferdam_memcpy

global_function kofferdam_memset
	mov	%rdi, %r8
	mov	%esi, %eax
	mov	%rdx, %rcx
	rep stosb
	mov	%r8, %rax
	return
end kofferdam_memset

/* Stands in for __stack_chk_fail. */
global_function kofferdam_smashed
	testb	$KD_IS_STRICT, WORD
	jz	__stack_chk_fail
	.globl	kd_smash_trap
kd_smash_trap:
	ud2
end kofferdam_smashed
