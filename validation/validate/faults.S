/* SPDX-License-Identifier: GPL-2.0 */
/* The parameters of faults.c, and its way into a compartment: the one that the gates take. */
#include "asm.h"

.macro parameter name
	.bss
object \name
	.quad	0
end \name
	.section .rodata
.Lname\@:
	.asciz	"\name"
	.section __param, "a"
	.balign	8
.Lrow\@:
	.org	.Lrow\@ + OFFSET__kernel_param__name
	.quad	.Lname\@
	.org	.Lrow\@ + OFFSET__kernel_param__ops
	.quad	param_ops_ulong
	.org	.Lrow\@ + OFFSET__kernel_param__level
	.byte	-1
	.org	.Lrow\@ + OFFSET__kernel_param__arg
	.quad	\name
	.org	.Lrow\@ + SIZE__kernel_param
.endm

	.irp	name, kind, address, way_in, way_out, rights, number
	parameter \name
	.endr

/* %rdi has the address, %esi says whether to write, and %r8b is the value. Leaves that in %r9. */
.macro touch
	xor	%r9d, %r9d
	test	%esi, %esi
	jz	7f
	mov	%r8b, (%rdi)
	jmp	8f
7:	movzbl	(%rdi), %r9d
8:
.endm

	.text

/* With no way in it keeps the core's rights, and with a way out the compartment is strict. */
global_function touch_confined
	mov	%edx, %r8d
	cmpq	$0, way_out(%rip)
	jne	touch_strictly
	mov	rights(%rip), %eax
	call	go_in
	touch
	/* The monitor takes rights that are no compartment's for the core's. */
	xor	%eax, %eax
	call	go_in
	mov	%r9d, %eax
	return
end touch_confined

function touch_strictly
	push	%rbp
	mov	%rsp, %rbp
	mov	number(%rip), %r10d
	call	go_in
	touch
	mov	%r9d, %eax
	pushq	way_out(%rip)
	return
end touch_strictly

/* By a return, since the monitor's routines have no endbr64. */
function go_in
	cmpq	$0, way_in(%rip)
	jne	1f
	return
1:	pushq	way_in(%rip)
	unwind_hint 8
	return
end go_in
