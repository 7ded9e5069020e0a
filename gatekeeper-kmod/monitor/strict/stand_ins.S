/* SPDX-License-Identifier: GPL-2.0 */
/* What a strict module's code calls in place of some of the kernel's functions, and of stores. */
#include "pks/pkrs.h"

	.text

/* The copy is one instruction, so a granted one takes only one fault per page. */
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

/* Replaces __stack_chk_fail. */
global_function kofferdam_smashed
	testb	$KD_IS_STRICT, CUR_DOMAIN
	jz	__stack_chk_fail
	.globl	kd_smash_trap
kd_smash_trap:
	ud2
end kofferdam_smashed

/*
 * Skip preempt_schedule() and the like, which a helper may end in but which cannot run on a private
 * stack. The next interrupt or task switch does the skipped work.
 */
.macro put_off name
global_function kd_hook_\name
	testb	$KD_IS_STRICT, CUR_DOMAIN
	jz	\name
	return
end kd_hook_\name
.endm

#define PUT_OFF(name) put_off name;
	KD_PUT_OFF(PUT_OFF)

/* A checked store, with its address in %rsi. Builds the struct frame of stores.c. */
global_function kofferdam_store
	pushfq
	.irp	register, rax, rcx, rdx, rdi, r8, r9, r10, r11, rbx, rbp, r12, r13, r14, r15, rsi
	push	%\register
	.endr
	mov	%rsp, %rdi
	call	kd_store
	.globl	kd_store_return
kd_store_return:
	add	$7 * 8, %rsp
	.irp	register, r11, r10, r9, r8, rdi, rdx, rcx, rax
	pop	%\register
	.endr
	popfq
	return
end kofferdam_store

/* An exit gate to kd_store_granted(). The gate's number is in %rsi. */
global_function kd_store_gate
	push	%rbp
	mov	%rsp, %rbp
	add	%rsi, %rsi
	push	%rsi
	call	kofferdam_depart
	.globl	kd_store_departed
kd_store_departed:
	mov	%rsp, %rsi
	call	kd_store_granted
	jmp	kofferdam_resume
end kd_store_gate
