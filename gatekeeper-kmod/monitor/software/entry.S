/* SPDX-License-Identifier: GPL-2.0 */
/* What a copy calls on its slow path, and the tables of the kernel's calls that it needs hooked. */
#include "asm.h"

#define KERNEL_CS 0x10
#define KERNEL_DS 0x18
#define REGS_SIZE (21 * 8)

/*
 * Give `handler` a struct pt_regs as an exception at the return address would, and go on as it has
 * left that. Keeps every register and flag that the handler does not change.
 */
.macro with_regs name, handler
global_function \name
	pushq	$KERNEL_DS
	pushq	$0
	pushf
	pushq	$KERNEL_CS
	pushq	4 * 8(%rsp)
	pushq	$-1
	.irp	register, rdi, rsi, rdx, rcx, rax, r8, r9, r10, r11, rbx, rbp, r12, r13, r14, r15
	push	%\register
	.endr
	lea	REGS_SIZE + 8(%rsp), %rax
	mov	%rax, OFFSET__pt_regs__sp(%rsp)
	cli
	cld
	mov	%rsp, %rdi
	call	\handler
	mov	OFFSET__pt_regs__ip(%rsp), %rax
	mov	%rax, REGS_SIZE(%rsp)
	.irp	register, r15, r14, r13, r12, rbp, rbx, r11, r10, r9, r8, rax, rcx, rdx, rsi, rdi
	pop	%\register
	.endr
	lea	3 * 8(%rsp), %rsp
	popf
	lea	2 * 8(%rsp), %rsp
	return_plainly
end \name
.endm

	.text
	with_regs kofferdam_check_store, kd_check_store
	with_regs kofferdam_check_helper, kd_check_helper

/* Each is a struct kd_site. */
#define SITE(call, function, hook) .quad call, function, kd_hook_##hook;
	.section .rodata.software_sites, "a"
object kd_software_sites
	KD_SOFTWARE_SITES(SITE)
end_object kd_software_sites

object kd_copy_sites
	KD_COPY_SITES(SITE)
end_object kd_copy_sites
