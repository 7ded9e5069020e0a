/* SPDX-License-Identifier: GPL-2.0 */
/* The traps by which code with strict rights gets to the monitor. */
#include "pks/pkrs.h"

	.section .rodata
/* The limit of this segment is the CPU's number. Not every emulator has rdpid. */
object kd_cpu_selector
	.long	0x7b
end kd_cpu_selector

	.text

/* Restore %gs, PKRS and the stack pointer, and then have kd_strict_trap() abandon the call. */
routine kd_gate_abused
	cli
	restore_gs
	mov	CUR_DOMAIN, %eax
	write_rights CUR_DOMAIN
	compare_gs
	jne	kd_gate_abused
	movzwl	STACK_INDEX, %eax
	and	$KD_DOMAIN_STACK_MASK, %eax
	jz	kd_abuse_trap
	mov	kd_stacks + KD_STACK_TOP(, %rax, 8), %rax
	/* Keep %rsp if it is usable, so that the frames survive for the event's stack trace. */
	sub	%rsp, %rax
	cmp	$KD_THREAD_SIZE / 2, %rax
	jb	kd_abuse_trap
	add	%rax, %rsp
label	kd_abuse_trap
	ud2
end kd_gate_abused

global_function kd_switch_abused
	push	%rbp
	mov	%rsp, %rbp
	jmp	kd_gate_abused
end kd_switch_abused

/* kd_strict_trap() reports the violation that %rdi points to. */
global_function kd_report_confined
	ud2
	return
end kd_report_confined
