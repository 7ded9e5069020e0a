/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The checks that follow each write of PKRS. Hijacked code can jump to a write with any registers
 * and any %gs, so nothing from before the write is trusted after it.
 */
#pragma once

#include "asm.h"
#include "pks/cpu.h"
#include "pks/strict/level.h"

#define STACK_INDEX CPU(KD_CPU_DOMAIN + KD_DOMAIN_STACK_SHIFT / 8)
#define CPU_NUMBER_MASK 0xfff

/* clang-format off */
/* Sets ZF if %gs is this CPU's, whose number it leaves in %rcx. Clobbers %rax. */
.macro compare_gs
	lsl	kd_cpu_selector(%rip), %ecx
	and	$CPU_NUMBER_MASK, %ecx
	rdgsbase %rax
	cmp	__per_cpu_offset(, %rcx, 8), %rax
.endm

/* Point %gs at this CPU's data again, if it is wrong. Interrupts off. Clobbers %rax and %rcx. */
.macro restore_gs
	compare_gs
	je	.Lsound\@
	mov	__per_cpu_offset(, %rcx, 8), %rax
	wrgsbase %rax
.Lsound\@:
.endm

/* A function of the strict level, whose caller has made a frame on %rbp. */
.macro routine name
global_function \name
	unwind_hint framed
.endm

.macro label name
	.globl	\name
\name:
.endm

/* Write %eax to PKRS, and check that it was `rights`. Clobbers %rcx and %rdx. */
.macro write_rights rights
	mov	$MSR_PKRS, %ecx
	xor	%edx, %edx
	wrmsr
	cmp	$MSR_PKRS, %ecx
	jne	kd_gate_abused
	cmp	\rights, %eax
	jne	kd_gate_abused
.endm

/* Check %gs. Needs a look_again of the same name, and 0 in %edx. Clobbers %rax and %rcx. */
.macro check_gs name
#if KD_STRICT
.L\name\()_look:
	compare_gs
	jne	.L\name\()_differs
#endif
.endm

/* Retry check_gs: the task may have migrated between its two reads, though hardly three times. */
.macro look_again name
#if KD_STRICT
.L\name\()_differs:
	inc	%edx
	cmp	$3, %edx
	jb	.L\name\()_look
	jmp	kd_gate_abused
#endif
.endm

/* Strict code gets the core's rights only from a routine that also chooses its stack. */
.macro if_confined label
#if KD_STRICT
	testb	$KD_IS_STRICT, CUR_DOMAIN
	jz	.Lfree\@
	cmpb	$0, kd_strict_traced(%rip)
	je	\label
.Lfree\@:
#endif
.endm

/* A check after a write has failed, which is harmless once protection is going off. */
.macro abused done
	cmpl	$KD_RIGHTS_CORE, kofferdam_core(%rip)
	jne	\done
#if KD_STRICT
	jmp	kd_gate_abused
#else
	ud2
#endif
.endm
	/* clang-format on */
