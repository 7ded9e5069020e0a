/* SPDX-License-Identifier: GPL-2.0 */
/* A routine for a store that rewriter/patching/stores.py has turned into a call. */
#pragma once

#include "asm.h"

/* clang-format off */
/* The address is in %rsi. Above the return address lie the store's form, %rsi and the value. */
.macro patched_store name, handler
global_function \name
	.irp	register, rdi, rdx, rcx, r8, r9, r10, r11
	push	%\register
	.endr
	/* struct kd_store */
	pushfq
	push	%rax
	pushq	12 * 8(%rsp)
	pushq	11 * 8(%rsp)
	push	%rsi
	mov	%rsp, %rdi
	call	\handler
	add	$2 * 8, %rsp
	pop	%rax
	mov	%rax, 12 * 8(%rsp)
	pop	%rax
	popfq
	.irp	register, r11, r10, r9, r8, rcx, rdx, rdi
	pop	%\register
	.endr
	return_plainly
end \name
.endm
		/* clang-format on */
