/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The hooks at the entries and returns of checked functions. A function with an ftrace site
 * preserves only the registers that the ABI asks it to, so %r11 and the flags are free at both.
 */
#include "asm.h"
#include "views/views.h"

.macro find_stack
	mov	%gs:KD_CURRENT_TASK_PLACE(%rip), %r11
	mov	OFFSET__task_struct__stack(%r11), %r11
.endm

	.text

/* Called directly by an ftrace site that no other tracer shares. */
global_function kd_view_from_site
	find_stack
	cmpl	$0, KD_VIEW_STATE_OFFSET(%r11)
	jne	1f
	return
1:	.irp	register, rax, rdi, rsi, rdx, rcx, r8, r9
	push	%\register
	.endr
	mov	7 * 8(%rsp), %rdi
	sub	$5, %rdi
	lea	8 * 8(%rsp), %rsi
	mov	(%rsi), %rdx
	call	kd_view_enter
	test	%rax, %rax
	jz	2f
	mov	%rax, 7 * 8(%rsp)
2:	.irp	register, r9, r8, rcx, rdx, rsi, rdi, rax
	pop	%\register
	.endr
	return
end kd_view_from_site

/* One of these two runs instead of a refused function, and returns -EPERM or 0. */
global_function kd_view_refusal
	mov	$-1, %rax
	return
end kd_view_refusal

global_function kd_view_nothing
	xor	%eax, %eax
	return
end kd_view_nothing

/* Each return of a checked function is a jump to here. */
global_function kd_view_return
	find_stack
	cmpb	$0, KD_VIEW_DEPTH(%r11)
	jne	1f
	return
1:	push	%rax
	push	%rdx
	lea	2 * 8(%rsp), %rdi
	call	kd_view_leave
	pop	%rdx
	pop	%rax
	return
end kd_view_return
