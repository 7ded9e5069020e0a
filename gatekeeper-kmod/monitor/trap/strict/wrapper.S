/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The wrapper of interrupts and exceptions in a strict compartment. The compartment can write the
 * trap's frame, so the handler gets a copy on the kernel's stack, and returns through that copy.
 * Like a gate, the wrapper can be jumped into, so it restores only strict rights, or those of one
 * single step that the monitor has judged.
 */
#include "pks/pkrs.h"

	.text

/* The entry code trusts %gs when it has interrupted the kernel. */
global_function kd_restore_gs
	restore_gs
	return
end kd_restore_gs

/* Replaces the call of the handler that %r8 numbers. %r10 keeps %rsp for rewind(). */
global_function kd_strict_wrap
	mov	%rsp, %r10
	.globl	kd_wrap_raise, kd_wrap_raised
kd_wrap_raise:
	mov	$MSR_PKRS, %ecx
	rdmsr
	mov	%eax, %r9d
	cmp	$KD_RIGHTS_CORE, %eax
	je	1f
	mov	$KD_RIGHTS_CORE, %eax
	write_rights $KD_RIGHTS_CORE
1:	cli
	cld
	compare_gs
	jne	kd_gate_abused
	mov	CUR_DOMAIN, %r11
	test	$KD_IS_STRICT, %r11b
	jz	kd_gate_abused
	cmp	$KD_TRAPS, %r8
	jae	kd_gate_abused
	mov	%rsp, %rdx
	movzbl	kd_trap_kinds(%r8), %eax
	sub	$KD_TRAP_DEBUG, %eax
	cmp	$KD_TRAP_READER - KD_TRAP_DEBUG, %eax
	ja	2f
	/* The next trap of this kind would overwrite a copy, so stay on the IST stack. */
	mov	%rsp, %rax
	sub	%gs:cea_exception_stacks(%rip), %rax
	cmp	$SIZE__cea_exception_stacks, %rax
	jae	kd_gate_abused
	jmp	3f
2:	unwind_hint framed
	movzwl	STACK_INDEX, %eax
	and	$KD_DOMAIN_STACK_MASK, %eax
	mov	kd_stacks + KD_STACK_ACTIVATION(, %rax, 8), %rsp
	sub	$2 * KD_TRAP_ROOM, %rsp
3:	unwind_hint 8
	movq	$KD_RIGHTS_CORE, CUR_DOMAIN
kd_wrap_raised:
	lea	8(%rsp), %rdi
	push	%rsi
	push	%rdi
	sub	$KD_TRAP_FRAME_SIZE - 24, %rsp
	push	%r11
	mov	%rsp, %rdi
	mov	%r8d, %esi
	mov	%r9d, %ecx
	call	kd_strict_trap_enter
	test	%rax, %rax
	jz	4f
	mov	KD_TRAP_FRAME_SIZE - 16(%rsp), %rdi
	mov	KD_TRAP_FRAME_SIZE - 8(%rsp), %rsi
	call	go_to_handler
4:	mov	%rsp, %rdi
	call	kd_trap_end
	/* Once the current domain is stored, an NMI may lower the rights, so push nothing. */
	pop	%rdx
	pop	%rdi
	add	$KD_TRAP_FRAME_SIZE - 16, %rsp
	test	%al, %al
	jz	5f
	mov	%rdx, CUR_DOMAIN
	cmp	$KD_RIGHTS_CORE, %edi
	jne	kd_write_pkrs
5:	return
end kd_strict_wrap

/* Jump to %rax by a return, since a handler has no endbr64. */
function go_to_handler
	push	%rax
	unwind_hint 8
	return
end go_to_handler
