/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/*
 * Inline guards around a privileged instruction that has been moved to a stub. They use no stack
 * and no %gs, since entry code and CPU bring-up have neither. Each checks before the instruction,
 * so that a bad value never lands, and after it, in case of a jump straight to the instruction. The
 * rewriter defines CORE and GUARD_*.
 */

	.set	MSR_PKRS, 0x6e1

/* Uses lea and jecxz to compare, so that the usual path preserves the flags. */
.macro guard_msr instruction:vararg
	lea	-MSR_PKRS(%rcx), %rcx
	jecxz	2f
1:	lea	MSR_PKRS(%rcx), %rcx
access:
	.byte	\instruction
	lea	-MSR_PKRS(%rcx), %rcx
	jecxz	3f
	jmp	5f
2:	cmpl	$CORE, kofferdam_armed(%rip)
	jne	1b
3:	cmpl	$CORE, kofferdam_armed(%rip)
	jne	5f
	/* The nop marks this ud2 as a guard's, and gives the distance back to the MSR write. */
4:	ud2
	nopl	GUARD_MARK + (4b - access) * 256 + GUARD_PKRS(%rax)
5:	lea	MSR_PKRS(%rcx), %rcx
.endm

/* A CPU in bring-up cannot take a trap, so force the bit on instead of checking it. */
.macro pin_bit control, bit, register
1:	bts	$\bit, %\register
	mov	%\register, %\control
	mov	%\control, %\register
	bt	$\bit, %\register
	jnc	1b
.endm

/* Load CR3 only with the kernel's own root page table; trap on any other value. */
.macro boot_root register
	cmp	kofferdam_boot_root(%rip), %\register
	jne	1f
	mov	%\register, %cr3
	mov	%cr3, %\register
	cmp	kofferdam_boot_root(%rip), %\register
	je	2f
1:	ud2
2:
.endm
