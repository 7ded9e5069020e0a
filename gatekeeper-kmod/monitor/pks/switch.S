/* SPDX-License-Identifier: GPL-2.0 */
/* The monitor's writes of PKRS, for gates and for C. */
#include "pks/pkrs.h"

	.text

/* Gates change to the rights in %eax, which may be a compartment's, a reader's or the core's. */
global_function kofferdam_switch
#if KD_STRICT
	/* A strict compartment has come to another's gate, and not through one of its own. */
	testb	$KD_IS_STRICT, CUR_DOMAIN
	jnz	kd_switch_abused
#endif
	test	$2 << (2 * KD_KEY_MONITOR), %eax
	jnz	kd_switch
	/* The gate saved this domain before protection was on, so the caller is the core. */
	mov	$KD_RIGHTS_CORE, %eax
	jmp	kd_switch
end kofferdam_switch

/* Change from any rights to those in %eax, by way of the core's. Clobbers only the flags. */
global_function kd_switch
	cmpl	$KD_RIGHTS_CORE, kofferdam_core(%rip)
	jne	3f
	cmp	%eax, CUR_DOMAIN
	je	3f
	push	%rcx
	push	%rdx
	mov	$MSR_PKRS, %ecx
	xor	%edx, %edx
	cmpl	$KD_RIGHTS_CORE, CUR_DOMAIN
	je	1f
	push	%rax
	mov	$KD_RIGHTS_CORE, %eax
	wrmsr
	cmp	$MSR_PKRS, %ecx
	jne	5f
	cmp	$KD_RIGHTS_CORE, %eax
	jne	5f
	check_gs raised
	if_confined 5f
4:	movl	$KD_RIGHTS_CORE, CUR_DOMAIN
	incq	CPU(KD_CPU_WRITES)
	pop	%rax
	cmp	$KD_RIGHTS_CORE, %eax
	je	2f
#if KD_STRICT
	mov	$MSR_PKRS, %ecx
	xor	%edx, %edx
#endif
1:	incq	CPU(KD_CPU_WRITES)
	mov	%eax, CUR_DOMAIN
#if KD_VKEYS
	test	$KD_IS_VKEY, %eax
	jnz	7f
#endif
	wrmsr
	cmp	$MSR_PKRS, %ecx
	jne	6f
	cmp	%eax, CUR_DOMAIN
	jne	6f
#if KD_STRICT
	check_gs lowered
	mov	CUR_DOMAIN, %eax
#endif
2:	pop	%rdx
	pop	%rcx
3:	return
5:	abused	4b
6:	abused	2b
	look_again raised
	look_again lowered
#if KD_VKEYS
	/* As in lower_vkey, in gates.S. */
7:	shr	$KD_VKEY_SHIFT, %eax
	cmpb	$0xff, kofferdam_vkeys + KD_VKEY_USES(, %rax, KD_VKEY_SIZE)
	je	8f
	incb	kofferdam_vkeys + KD_VKEY_USES(, %rax, KD_VKEY_SIZE)
8:	mov	kofferdam_vkeys(, %rax, KD_VKEY_SIZE), %eax
	mov	$MSR_PKRS, %ecx
	xor	%edx, %edx
	wrmsr
	cmp	$MSR_PKRS, %ecx
	jne	6b
	mov	%eax, %ecx
	mov	CUR_DOMAIN, %eax
	test	$KD_IS_VKEY, %eax
	jz	6b
	shr	$KD_VKEY_SHIFT, %eax
	cmp	%ecx, kofferdam_vkeys(, %rax, KD_VKEY_SIZE)
	jne	8b
	check_gs vkey
	mov	CUR_DOMAIN, %eax
	jmp	2b
	look_again vkey
#endif
end kd_switch

/*
 * Write PKRS. The checks pass only the current domain's rights, a single step's, or the core's.
 * Writes no memory. A CPU that comes up for the first time has no number in its GDT yet.
 */
global_function kd_write_pkrs
	mov	%edi, %eax
	mov	$MSR_PKRS, %ecx
	xor	%edx, %edx
	wrmsr
	cmp	$MSR_PKRS, %ecx
	jne	2f
	cmp	%eax, CUR_DOMAIN
	je	3f
	cmpq	$0, CUR_DOMAIN
	js	3f
	cmp	$KD_RIGHTS_CORE, %eax
	jne	4f
	if_confined 2f
3:
#if KD_STRICT
	lsl	kd_cpu_selector(%rip), %ecx
	jnz	1f
	check_gs written
#endif
1:	return
4:
#if KD_VKEYS
	/* With a virtual key, look the rights up again: they may have changed since the read. */
	mov	CUR_DOMAIN, %edi
	test	$KD_IS_VKEY, %edi
	jz	2f
	shr	$KD_VKEY_SHIFT, %edi
	mov	kofferdam_vkeys(, %rdi, KD_VKEY_SIZE), %edi
	cmp	%eax, %edi
	je	3b
	jmp	kd_write_pkrs
#endif
2:	abused	1b
	look_again written
end kd_write_pkrs
