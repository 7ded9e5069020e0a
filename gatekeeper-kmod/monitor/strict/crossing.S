/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What strict gates call, to change rights and stacks together. The gate has made a frame on %rbp.
 *
 * After a write of PKRS, the next address and stack come only from the current domain and our
 * tables. The current domain is set before rights are lowered and after they are raised. An
 * interrupt in between returns with strict rights; rewind() in trap/strict/traps.c allows for that.
 */
#include "pks/pkrs.h"

/* Take the core's rights. An interrupt before the current domain is stored restarts this macro. */
.macro raise
	mov	$KD_RIGHTS_CORE, %eax
	write_rights $KD_RIGHTS_CORE
	compare_gs
	jne	kd_gate_abused
.endm

.macro begin_activation
	.irp	register, rbx, r12, r13, r14, r15
	push	%\register
	.endr
	pushfq
.endm

	.text

/* Entry from the core, with a private stack in %r10. Returns on that stack, with strict rights. */
routine kofferdam_enter
	begin_activation
.Lhas_stack:
	push	%r10
	mov	%rsp, KD_STACK_ACTIVATION(%r10)
	mov	KD_STACK_WORD(%r10), %rax
	mov	%rax, CUR_DOMAIN
label	kd_enter_switch
	mov	KD_STACK_TOP(%r10), %rsp
	mov	%rcx, %r10
	mov	%rdx, %r11
	write_rights CUR_DOMAIN
	check_gs enter
	mov	%r10, %rcx
	mov	%r11, %rdx
.Lentered:
	pushq	-8(%rbp)
	return
	look_again enter
end kofferdam_enter

/* Entry from a compartment, or with no cached stack, or protection off. %r10 numbers the callee. */
routine kofferdam_enter_slowly
	begin_activation
	mov	CUR_DOMAIN, %eax
	mov	%eax, KD_ACTIVATION_CALLER - 8(%rsp)
	mov	$KD_RIGHTS_CORE, %eax
	call	kofferdam_switch
	.irp	register, rdi, rsi, rdx, rcx, r8, r9
	push	%\register
	.endr
	mov	%r10, %rdi
	call	kd_stack_take
	.irp	register, r9, r8, rcx, rdx, rsi, rdi
	pop	%\register
	.endr
	mov	%rax, %r10
	test	%rax, %rax
	jnz	.Lhas_stack
	push	%rax
	jmp	.Lentered
end kofferdam_enter_slowly

/* The end of every entry gate. Counts the entry's write of PKRS as well as its own. */
routine kofferdam_leave
	mov	%rax, %r10
	mov	%rdx, %r11
	testb	$KD_IS_STRICT, CUR_DOMAIN
	jz	3f
label	kd_leave_raise
	raise
	movzwl	STACK_INDEX, %eax
	mov	kd_stacks + KD_STACK_ACTIVATION(, %rax, 8), %rsp
	lea	KD_ACTIVATION_FRAME(%rsp), %rbp
	movq	$KD_RIGHTS_CORE, CUR_DOMAIN
label	kd_leave_raised
	cld
	addq	$2, CPU(KD_CPU_WRITES)
	cmpl	$0, KD_ACTIVATION_CALLER(%rsp)
	jne	4f
	mov	(%rsp), %rax
	mov	KD_STACK_SPARE(%rax), %rcx
	xchg	%rax, %gs:(%rcx)
	test	%rax, %rax
	js	2f
1:	.set	at, 16
	.irp	register, r15, r14, r13, r12, rbx
	mov	at(%rsp), %\register
	.set	at, at + 8
	.endr
	mov	%r10, %rax
	mov	%r11, %rdx
	leave
	return
2:	mov	%rax, (%rsp)
	/* The compartment never got strict rights, or has lost them to a revert. */
3:	lea	-KD_ACTIVATION_FRAME(%rbp), %rsp
4:	mov	(%rsp), %rdi
	mov	%r10, %rbx
	mov	%r11, %r12
	call	kd_stack_give
	mov	%rbx, %r10
	mov	%r12, %r11
	mov	KD_ACTIVATION_CALLER(%rsp), %eax
	call	kofferdam_switch
	jmp	1b
end kofferdam_leave

/*
 * An exit gate has pushed twice its number. The gate resumes below the activation record, with the
 * core's rights and every register as it was, since some callees in assembly must keep them all.
 */
routine kofferdam_depart
	push	%rax
	push	%rcx
	push	%rdx
label	kd_depart_raise
	raise
	mov	KD_DEPART_DEPTH - 8(%rsp), %edx
	and	$2 * (KD_DEPARTURES - 1), %edx
	mov	CUR_DOMAIN, %eax
	cmp	%eax, kd_departure_rights(, %rdx, 2)
	jne	kd_gate_abused
	movzwl	STACK_INDEX, %eax
	mov	kd_stacks + KD_STACK_ACTIVATION(, %rax, 8), %rsp
	movq	$KD_RIGHTS_CORE, CUR_DOMAIN
label	kd_depart_raised
	cld
	addq	$2, CPU(KD_CPU_WRITES)
	pushq	kd_departures(, %rdx, 4)
	mov	-24(%rbp), %rax
	mov	-32(%rbp), %rcx
	mov	-40(%rbp), %rdx
	return
end kofferdam_depart

/* The end of every exit gate, with %rsp at the activation record. The compartment chose %rbp. */
routine kofferdam_resume
	cmpl	$KD_RIGHTS_CORE, kofferdam_strict(%rip)
	jne	1f
	push	%rax
	mov	8(%rsp), %rax
	popq	KD_STACK_KEPT(%rax)
	mov	%rcx, KD_STACK_KEPT + 8(%rax)
	mov	%rdx, KD_STACK_KEPT + 16(%rax)
	mov	KD_STACK_WORD(%rax), %rax
	mov	%rax, CUR_DOMAIN
label	kd_resume_switch
	mov	%rbp, %rsp
	write_rights CUR_DOMAIN
	check_gs resume
	movzwl	STACK_INDEX, %eax
	mov	kd_stacks + KD_STACK_KEPT + 16(, %rax, 8), %rdx
	mov	kd_stacks + KD_STACK_KEPT + 8(, %rax, 8), %rcx
	mov	kd_stacks + KD_STACK_KEPT(, %rax, 8), %rax
1:	leave
	return
	look_again resume
end kofferdam_resume
