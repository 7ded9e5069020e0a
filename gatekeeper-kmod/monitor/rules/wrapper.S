/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The code that runs at the start of a hooked function, and the helpers that exit gates call. The
 * function is resumed by a return, since there is no endbr64 after an ftrace site.
 */
#include "asm.h"
#include "unwind/call.h"

/* `frame` is the distance from %rsp to the struct kd_call. */
.macro each_register operation, frame=0
	.set	at, \frame + KD_CALL_ARGUMENTS
	.irp	register, rdi, rsi, rdx, rcx, r8, r9, rax, r10, r11
	\operation \register, at
	.set	at, at + 8
	.endr
.endm

.macro save register, at
	mov	%\register, \at(%rsp)
.endm

.macro load register, at
	mov	\at(%rsp), %\register
.endm

.macro go_on frame
	pushq	\frame + KD_CALL_NEXT(%rsp)
	cmpq	$0, \frame + 8 + KD_CALL_DIRECT(%rsp)
	jne	1f
	unwind_hint 8
	return
1:	pushq	\frame + 8 + KD_CALL_DIRECT(%rsp)
	unwind_hint 8
	return
.endm

	.text

/* On entry, the stack holds the address at which the function resumes, then its return address. */
	.globl	kd_from_site, kd_from_ftrace, kd_wrapper_end, kd_wrapped_return, kd_entered_return
	.globl	kd_wide_return

/* Called by an ftrace site that is ours alone, or sent here by our kprobe. */
function kd_from_site
	unwind_hint 16
	sub	$KD_CALL_NEXT, %rsp
	each_register save
	mov	KD_CALL_NEXT(%rsp), %rax
	xor	%r10d, %r10d
	jmp	1f
end kd_from_site

/* Runs after ftrace's callbacks. %r10 packs the low halves of the hook's key and a direct call. */
function kd_from_ftrace
	unwind_hint 16
	sub	$KD_CALL_NEXT, %rsp
	each_register save
	movslq	%r10d, %rax
	sar	$32, %r10
1:	mov	%rax, KD_CALL_KEY(%rsp)
	mov	%r10, KD_CALL_DIRECT(%rsp)
	mov	%rsp, %rdi
	call	kd_call_begin
	cmp	$KD_CALL_REFUSE, %eax
	ja	3f
	each_register load
	je	5f
	cmpq	$0, KD_CALL_DIRECT(%rsp)
	jne	2f
	add	$KD_CALL_NEXT, %rsp
	unwind_hint 8
	return
2:	add	$KD_CALL_DIRECT, %rsp
	unwind_hint 8
	return

3:	cmp	$KD_CALL_WRAP, %eax
	each_register load
	je	6f
	call	kd_go_on
kd_entered_return:
4:	mov	%rax, KD_CALL_AX(%rsp)
	push	%rdx
	lea	8(%rsp), %rdi
	call	kd_call_end
	/* The callers of a function with no ftrace site may know which registers it keeps. */
	pop	%rax
	mov	%rax, KD_CALL_ARGUMENTS + 16(%rsp)
	each_register load
5:	add	$KD_CALL_NEXT + 8, %rsp
	return
6:	call	kd_go_on
kd_wrapped_return:
	jmp	4b
end kd_from_ftrace

/* Go on with the function, which finds its stack arguments at the bottom of the frame. */
function kd_go_on
	cmpb	$0, 8 + KD_CALL_IS_WIDE(%rsp)
	jne	call_wide
	go_on	8
end kd_go_on

	.set	.Lwide, 8 * KD_VARIADIC_SLOTS + 8
	.set	.Lwide_callee, .Lwide + 8

/* A variadic function's stack arguments go below the frame, so other calls need no such room. */
function call_wide
	sub	$8 * KD_VARIADIC_SLOTS, %rsp
	mov	%rsp, %rdi
	lea	.Lwide(%rsp), %rsi
	call	kd_call_widen
	each_register load, .Lwide
	call	go_on_wide
kd_wide_return:
	add	$8 * KD_VARIADIC_SLOTS, %rsp
	return
end call_wide

function go_on_wide
	go_on	.Lwide_callee
end go_on_wide

/* A heap gate has put its number in %r10, and the allocator in %r11. */
global_function kofferdam_allocate
	.irp	register, r9, r8, rcx, rdx, rsi, rdi
	push	%\register
	.endr
	mov	%rsp, %rdi
	mov	%r10d, %esi
	shr	%esi
	mov	%r11, %rdx
	mov	%rbp, %rcx
	call	kd_allocate
	add	$6 * 8, %rsp
	return
end kofferdam_allocate
kd_wrapper_end:

/*
 * Ask whether a watched gate may make its call. An indirect gate has pushed its target. If it may,
 * sets ZF and keeps every register; otherwise %rax has the result that the module gets instead.
 */
global_function kofferdam_ask
	.irp	register, r11, r10, rax, r9, r8, rcx, rdx, rsi, rdi
	push	%\register
	.endr
	mov	9 * 8(%rsp), %rdi
	mov	10 * 8(%rsp), %rsi
	mov	%rsp, %rdx
	call	kd_call_is_refused
	test	%al, %al
	.irp	register, rdi, rsi, rdx, rcx, r8, r9, rax, r10, r11
	pop	%\register
	.endr
	return_plainly
end kofferdam_ask

/*
 * Copy a gate's stack arguments, which may reach into the next page. The gate has made room, and
 * has pushed %rax and their count; %rax points to the first. Keeps every other register.
 */
global_function kofferdam_copy
	.irp	register, r11, r10, r9, r8, rcx, rdx, rsi, rdi
	push	%\register
	.endr
	lea	11 * 8(%rsp), %rdi
	mov	%rax, %rsi
	mov	9 * 8(%rsp), %rdx
	call	kd_copy_slots
	.irp	register, rdi, rsi, rdx, rcx, r8, r9, r10, r11
	pop	%\register
	.endr
	return_plainly
end kofferdam_copy

/* Where an attached module's gates lead until the monitor has looked up its imports. */
global_function kd_unbound
	ud2
end kd_unbound
