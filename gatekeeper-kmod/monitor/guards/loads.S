/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The only copies of the instructions that load control registers and descriptor tables. Stubs call
 * them with the operand in %rdi, and they keep every other register. They use no %gs, which is not
 * yet set when the kernel resumes. Each checks before the load, so that a bad value never lands,
 * and reads the register back after it, in case code jumps straight to the instruction.
 */
#include "pks/pkrs.h"

#define LAST_ROOT_ENTRY (8 * 511)

/* kd_guard_trap() reports, and sets ZF if the instruction is to go ahead all the same. */
.macro trap guard
	ud2
	nopl	KD_GUARD_MARK + \guard(%rax)
.endm

/* Jump to `label` if PKRS, which a forged %gs or GDT cannot hide, is strict. Clobbers %rax. */
.macro if_strict_rights label
#if KD_STRICT
	cmpb	$0, kd_strict_traced(%rip)
	jne	.Lfree\@
	push	%rcx
	push	%rdx
	mov	$MSR_PKRS, %ecx
	rdmsr
	pop	%rdx
	pop	%rcx
	test	$KD_IS_STRICT, %al
	jnz	\label
.Lfree\@:
#endif
.endm

/* `accept` sets ZF if the value in %rax is good, and may clobber only that register. */
.macro checked_load name, guard, accept, load, read_back, room=0
global_function kofferdam_load_\name
	push	%rax
	if_strict_rights 3f
	mov	%rdi, %rax
	\accept
	jne	3f
1:
.if \room
	sub	$\room, %rsp
.endif
	\load
	\read_back
.if \room
	mov	%rsp, %rax
.endif
	\accept
.if \room
	lea	\room(%rsp), %rsp
.endif
	jne	4f
	if_strict_rights 4f
2:	pop	%rax
	return_plainly
3:	cmpl	$KD_RIGHTS_CORE, kofferdam_core(%rip)
	jne	1b
	trap	\guard
	je	1b
	jmp	2b
4:	cmpb	$0, kd_enforcing(%rip)
	je	2b
#if KD_STRICT
	/* Nothing more may run on page tables that a strict compartment has made. */
.ifc \name, cr3
	cmp	kofferdam_boot_root(%rip), %rdi
	mov	kofferdam_boot_root(%rip), %rdi
	jne	1b
.endif
	mov	$\guard, %edi
	jmp	kd_strict_bypassed
#else
	mov	$\guard, %edi
	call	kd_guard_bypassed
	ud2
#endif
end kofferdam_load_\name
.endm

.macro has_bit bit
	not	%eax
	test	$1 << \bit, %eax
.endm

.macro anything
	cmp	%eax, %eax
.endm

/* Every address space but the firmware's shares the top-level entry that maps the kernel. */
.macro maps_kernel
#if KD_SEALS_TABLES
	call	test_root
	jne	9f
#endif
	shl	$12, %rax
	shr	$24, %rax
	shl	$12, %rax
	add	page_offset_base(%rip), %rax
#if HAS__efi_mm
	cmp	efi_mm + OFFSET__mm_struct__pgd(%rip), %rax
	je	9f
#endif
	mov	LAST_ROOT_ENTRY(%rax), %rax
	cmp	init_top_pgt + LAST_ROOT_ENTRY(%rip), %rax
9:
.endm

.macro is_selector value, or_else
	cmp	$\value, %ax
	je	9f
	cmp	$\or_else, %ax
9:
.endm

/* Set ZF if a C function accepts the table that %rax names. Keeps every register. */
.macro table_test name, function
function \name
	.irp	register, rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11
	push	%\register
	.endr
	mov	%rax, %rdi
	call	\function
	cmp	$1, %al
	.irp	register, r11, r10, r9, r8, rdi, rsi, rdx, rcx, rax
	pop	%\register
	.endr
	return_plainly
end \name
.endm

	.text
	table_test test_gdt, kd_is_kernels_gdt
	table_test test_idt, kd_is_kernels_idt
#if KD_SEALS_TABLES
	table_test test_root, kd_is_known_root
#endif

	checked_load cr0, KD_GUARD_CR0, "has_bit 16", "mov %rdi, %cr0", "mov %cr0, %rax"
	checked_load cr2, KD_GUARD_CR0, "anything", "mov %rdi, %cr2", "mov %cr2, %rax"
	checked_load cr3, KD_GUARD_CR3, "maps_kernel", "mov %rdi, %cr3", "mov %cr3, %rax"
	checked_load cr4, KD_GUARD_CR4, "has_bit 24", "mov %rdi, %cr4", "mov %cr4, %rax"
	checked_load gdt, KD_GUARD_GDT, "call test_gdt", "lgdt (%rdi)", "sgdt (%rsp)", 16
	checked_load idt, KD_GUARD_IDT, "call test_idt", "lidt (%rdi)", "sidt (%rsp)", 16
	/* The GDT has one slot for an LDT, and one for the TSS. */
	checked_load ldt, KD_GUARD_LDT, "is_selector 0x50, 0", "lldt %di", "sldt %eax"
	checked_load tr, KD_GUARD_TR, "is_selector 0x40, 0x40", "ltr %di", "str %eax"

/* Sets ZF if the running code may learn where a descriptor table is. */
global_function kofferdam_may_store
	push	%rax
	testb	$2 << (2 * KD_KEY_CORE), CUR_DOMAIN
	jz	1f
	trap	KD_GUARD_STORE
1:	pop	%rax
	return_plainly
end kofferdam_may_store

#if KD_STRICT
/* Take the core's rights and a sound stack, which panic() needs. %edi numbers the guard. */
global_function kd_strict_bypassed
	unwind_hint framed
	mov	$KD_RIGHTS_CORE, %eax
	write_rights $KD_RIGHTS_CORE
	cli
	cld
	restore_gs
	movq	$KD_RIGHTS_CORE, CUR_DOMAIN
	mov	%gs:cea_exception_stacks(%rip), %rsp
	add	$OFFSET__cea_exception_stacks__MCE_stack + SIZE__cea_exception_stacks__MCE_stack, %rsp
	call	kd_guard_bypassed
	ud2
end kd_strict_bypassed
#endif
