/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/*
 * The guards that stand in line, around a privileged instruction that has been moved. They use no
 * stack and no %gs, since entry code and a CPU that is coming up have neither. Each checks before
 * the instruction, so that a bad value never lands, and after it, for whoever jumps straight there.
 * The rewriter defines CORE and GUARD_*.
 */

	.set	MSR_PKRS, 0x6e1

/* Keeps the flags on its usual path, which is why it subtracts and tests with lea and jecxz. */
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
	/* The monitor knows its traps by the nop, which also says how far back the write is. */
4:	ud2
	nopl	GUARD_MARK + (4b - access) * 256 + GUARD_PKRS(%rax)
5:	lea	MSR_PKRS(%rcx), %rcx
.endm

/* A CPU that is coming up can take no trap, so the bit is put in whether it was asked for or not. */
.macro pin_bit control, bit, register
1:	bts	$\bit, %\register
	mov	%\register, %\control
	mov	%\control, %\register
	bt	$\bit, %\register
	jnc	1b
.endm

/* It loads the kernel's own root table, and no other. */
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
