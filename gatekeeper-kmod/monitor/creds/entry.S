/* SPDX-License-Identifier: GPL-2.0 */
/* The routines that patched stores to creds call, and the check that begins each system call. */
#include "x86/patched_store.h"
#include "pks/cpu.h"
#include "creds/creds.h"

#define USAGE_FORM (KD_FORM_LOCKED + KD_FORM_SIZE * (2 + SIZE__cred__usage / 8))

	.text

	patched_store kd_cred_store, kd_checked_cred_store

/*
 * Take a reference from the reference cache, or put one there, if the cache is this cred's, holds
 * at least `least`, and the number stays in range. %rsi has the count's address. The flags come out
 * as for a count that stays above 0.
 */
.macro count name, step, least, operation
global_function \name
	push	%rax
	push	%rcx
	push	%rdx
	/* A compartment cannot write the reference caches. */
	testb	$2 << (2 * KD_KEY_CORE), CUR_DOMAIN
	jnz	1f
	imul	$KD_REF_CACHE_FACTOR, %esi, %ecx
	shr	$KD_REF_CACHE_HASH_SHIFT, %ecx
	and	kd_ref_cache_mask(%rip), %ecx
	add	kd_ref_caches(%rip), %rcx
	mov	(%rcx), %rax
2:	lea	-\least(%rax), %rdx
	sub	%rsi, %rdx
	cmp	$KD_REF_CACHE_MOST - 1, %rdx
	jae	1f
	lea	\step(%rax), %rdx
	lock cmpxchg %rdx, (%rcx)
	jne	2b
	and	$KD_REF_CACHE_MOST, %edx
	pop	%rdx
	pop	%rcx
	pop	%rax
	return_plainly
1:	pop	%rdx
	pop	%rcx
	pop	%rax
	push	$1
	push	%rsi
	push	$\operation + USAGE_FORM
	call	kd_cred_store
	lea	3 * 8(%rsp), %rsp
	return_plainly
end \name
.endm

	count	kd_cred_get, -1, 2, KD_STORE_INC
	count	kd_cred_put, 1, 1, KD_STORE_DEC

/* non_rcu is set only in a cred that lives for one system call. Clearing it may fault. */
global_function kd_cred_clear_and_get
	cmpl	$0, OFFSET__cred__non_rcu - OFFSET__cred__usage(%rsi)
	je	kd_cred_get
	movl	$0, OFFSET__cred__non_rcu - OFFSET__cred__usage(%rsi)
	jmp	kd_cred_get
end kd_cred_clear_and_get

/* The entry code has saved the program's registers, and interrupts are off. */
.macro compare_with_shadow handler
	mov	%gs:KD_CURRENT_TASK_PLACE(%rip), %rax
	mov	%rax, %rcx
	shr	$KD_SHADOW_SHIFT, %rcx
	and	kd_shadow_mask(%rip), %rcx
	add	kd_shadow(%rip), %rcx
	cmp	(%rcx), %rax
	jne	1f
	mov	8(%rcx), %rcx
	cmp	OFFSET__task_struct__cred(%rax), %rcx
	jne	1f
	cmp	OFFSET__task_struct__real_cred(%rax), %rcx
	je	\handler
1:	push	%rdi
	push	%rsi
	call	kd_system_call_is_refused
	pop	%rsi
	pop	%rdi
.endm

/* The 32-bit handlers take the call's number from the saved registers. */
.macro system_call_32 handler
	compare_with_shadow "\handler"
	jmp	\handler
.endm

/* The 64-bit handler gets the number as an argument, before or after the pt_regs pointer. */
.macro system_call handler
	compare_with_shadow "\handler"
	test	%al, %al
	jz	\handler
	lea	8(%rsp), %rax
	mov	$-1, %rcx
	cmp	%rax, %rsi
	cmove	%rcx, %rdi
	cmovne	%rcx, %rsi
	jmp	\handler
.endm

.macro hook number, handler, kind
global_function kd_system_call_\number
	\kind	"\handler"
end kd_system_call_\number
.endm

#define HOOK(call, handler, kind, number) hook number, QUOTE(handler), kind;
	KD_SYSTEM_CALL_SITES(HOOK)
