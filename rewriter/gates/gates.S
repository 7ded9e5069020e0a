/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/*
 * The gates that are added to a module. The rewriter defines OWN (the compartment's rights), VKEY
 * (its virtual key, or 0), CORE, the CPU_* offsets, the VERDICT_* values, IBT and RETURN_THUNK, and
 * then uses the macros once for each gate. It derives ORC from the instructions, so keep every
 * frame on %rsp.
 *
 * The current domain (CPU_DOMAIN) says whose code is running on this CPU. Only the core's rights
 * can write it, so it is written before rights are lowered and after they are raised. Hence,
 * whenever it says CORE, PKRS does too. The interrupt wrappers' fast path relies only on that.
 *
 * kofferdam_core is CORE while protection is on, and matches no domain otherwise.
 */

	.set	MSR_PKRS, 0x6e1
	.set	EPERM, 1
	.set	PAGE_SIZE, 4096

.macro return
.if RETURN_THUNK
	jmp	__x86_return_thunk
.else
	ret
	int3
.endif
.endm

.macro function name
	.type	\name, @function
\name:
.endm

.macro if_own label
	cmpl	$OWN, %gs:kofferdam_cpu+CPU_DOMAIN(%rip)
	je	\label
.endm

.macro if_not_own label
	cmpl	$OWN, %gs:kofferdam_cpu+CPU_DOMAIN(%rip)
	jne	\label
.endm

/*
 * Stack arguments may seem to reach past the top of the stack, which is always the end of a page.
 * So the gate pushes them itself only if the last slot is in the page that \base points to.
 * Otherwise kofferdam_copy copies those that exist, and the gate continues at label 8. The slots
 * start `first` bytes above \base once %rax is pushed, and `source` bytes above once their copy has
 * room too.
 */
.macro unless_in_one_page slots, base, first, source
	push	%rax
	mov	%e\base, %eax
	or	$-PAGE_SIZE, %eax
	add	$\first + 8 * \slots - 1, %eax
	pop	%rax
	jnc	7f
	lea	-8 * \slots(%rsp), %rsp
	push	%rax
	lea	\source(%r\base), %rax
	pushq	$\slots
	call	kofferdam_copy
	lea	8(%rsp), %rsp
	pop	%rax
	jmp	8f
7:
.endm

/* Each push brings the next slot to the same offset. `above` counts slots that the gate pushed. */
.macro copy_arguments slots, above=0
.if \slots
	unless_in_one_page \slots, sp, 8*(\above+2), 8*(\above+2+\slots)
	.rept	\slots
	pushq	8 * (\slots + \above)(%rsp)
	.endr
8:
.endif
.endm

/* Preserves the flags, in which some assembly helpers return their result. */
.macro drop_arguments slots
.if \slots
	lea	8 * \slots(%rsp), %rsp
.endif
.endm

/* The loader patches a retpoline in place, and needs six bytes to do so for %r8 to %r15. */
.macro branch insn, target, wide=0
.if \wide
	.byte	0x2e
.endif
	\insn	\target
.endm

.macro if_not_core label
	mov	kofferdam_core(%rip), %eax
	cmp	%eax, %gs:kofferdam_cpu+CPU_DOMAIN(%rip)
	jne	\label
.endm

/* From CORE to OWN. Clobbers %rax, %rcx and %rdx. */
.macro lower done
.if VKEY
	lower_vkey \done
.else
	lower_fixed_key \done
.endif
.endm

/* With a virtual key, OWN is only an ID: PKRS is looked up, and any interrupt can change it. */
.macro lower_vkey done
	.set	.Lrow, VKEY * VKEY_SIZE
	incq	%gs:kofferdam_cpu+CPU_WRITES(%rip)
	movl	$OWN, %gs:kofferdam_cpu+CPU_DOMAIN(%rip)
	cmpb	$0xff, kofferdam_vkeys+.Lrow+VKEY_USES(%rip)
	je	\done\()_again
	incb	kofferdam_vkeys+.Lrow+VKEY_USES(%rip)
\done\()_again:
	mov	kofferdam_vkeys+.Lrow(%rip), %eax
	mov	$MSR_PKRS, %ecx
	xor	%edx, %edx
	wrmsr
	cmp	$MSR_PKRS, %ecx
	jne	\done\()_abused
	if_not_own \done\()_abused
	cmp	%eax, kofferdam_vkeys+.Lrow(%rip)
	jne	\done\()_again
\done:
.endm

.macro lower_fixed_key done
	mov	$OWN, %eax
	incq	%gs:kofferdam_cpu+CPU_WRITES(%rip)
	mov	%eax, %gs:kofferdam_cpu+CPU_DOMAIN(%rip)
	mov	$MSR_PKRS, %ecx
	xor	%edx, %edx
	wrmsr
	/* Code that jumps straight to the wrmsr can choose only the rights that it already has. */
	cmp	$MSR_PKRS, %ecx
	jne	\done\()_abused
	cmp	%eax, %gs:kofferdam_cpu+CPU_DOMAIN(%rip)
	jne	\done\()_abused
\done:
.endm

/* From OWN to CORE. Clobbers %rax, %rcx and %rdx. */
.macro raise done
	if_not_own \done
	mov	$MSR_PKRS, %ecx
	mov	$CORE, %eax
	xor	%edx, %edx
	wrmsr
	cmp	$MSR_PKRS, %ecx
	jne	\done\()_abused
	cmp	$CORE, %eax
	jne	\done\()_abused
	if_not_own \done\()_abused
	mov	%eax, %gs:kofferdam_cpu+CPU_DOMAIN(%rip)
	incq	%gs:kofferdam_cpu+CPU_WRITES(%rip)
\done:
.endm

/* A check after wrmsr has failed. Trap, unless a revert overtook the task in mid-gate. */
.macro abused done
\done\()_abused:
	cmpl	$CORE, kofferdam_core(%rip)
	jne	\done
	ud2
.endm

.macro support_routines
/* Take OWN rights at the start of a C function, where %rax, %r10 and %r11 are free. */
function enter
	if_not_core 1f
	mov	%rcx, %r10
	mov	%rdx, %r11
	lower	.Lentered
	mov	%r10, %rcx
	mov	%r11, %rdx
	return
1:	mov	$OWN, %eax
	jmp	kofferdam_switch
	abused	.Lentered

/*
 * Take OWN rights when a callee returns. Preserves every register, as some callees must. After a
 * tail call the return address is in an entry gate, which would raise again, so skip the switch.
 */
function resume
	push	%rax
	mov	8(%rsp), %rax
	cmp	$entries_start, %rax
	jae	3f
2:	if_not_core 1f
	push	%rcx
	push	%rdx
	lower	.Lresumed
	pop	%rdx
	pop	%rcx
	pop	%rax
	return
1:	mov	$OWN, %eax
	call	kofferdam_switch
	pop	%rax
	return
3:	cmp	$entries_end, %rax
	jae	2b
	pop	%rax
	return
	abused	.Lresumed

/* Take the core's rights before calling a C function. */
function depart
	mov	%rcx, %r10
	mov	%rdx, %r11
	raise	.Ldeparted
	mov	%r10, %rcx
	mov	%r11, %rdx
	return
	abused	.Ldeparted

/* The end of every entry gate; the caller's domain is on the stack. */
leave_compartment:
	mov	%rax, %r10
	mov	%rdx, %r11
	raise	.Lleft
	mov	%r11, %rdx
	pop	%rax
	cmp	$CORE, %eax
	jne	1f
	mov	%r10, %rax
	return
	/* The caller is another compartment, or came in while protection was off. */
1:	call	kofferdam_switch
	mov	%r10, %rax
	return
	abused	.Lleft
.endm

/* If any compartment is strict, each PKRS write must check %gs, so the monitor does them all. */
.macro support_beside_strict
function enter
	mov	$OWN, %eax
	jmp	kofferdam_switch

function resume
	push	%rax
	mov	$OWN, %eax
	call	kofferdam_switch
	pop	%rax
	return

function depart
	mov	$CORE, %eax
	jmp	kofferdam_switch

leave_compartment:
	mov	%rax, %r10
	pop	%rax
	call	kofferdam_switch
	mov	%r10, %rax
	return
.endm

.macro entry_start name
	.balign	16, 0xcc
function \name
.if IBT
	.byte	0xf3, 0x0f, 0x1e, 0xfa	/* endbr64 */
.endif
.endm

/*
 * A caller that already has the compartment's rights jumps straight to the function. If the
 * function writes nothing (switches=0), so does any caller that cannot read code, unless a
 * livepatch may have replaced the function.
 */
.macro entry_gate name, target, slots, switches=1
	entry_start \name
.if !\switches
	cmpb	$0, kofferdam_patched(%rip)
	jne	1f
	testb	$CODE_IS_CLOSED, %gs:kofferdam_cpu+CPU_DOMAIN(%rip)
	jne	\target
1:
.endif
	if_own	\target
	pushq	%gs:kofferdam_cpu+CPU_DOMAIN(%rip)
	copy_arguments \slots, 1
	call	enter
	call	\target
	drop_arguments \slots
	jmp	leave_compartment
.endm

/* A compartment with software checks keeps its caller's rights. */
.macro software_entry_gate name, target, unused:vararg
	entry_start \name
	jmp	\target
.endm

/* The monitor sets a gate's byte while a rule applies to it, or while calls are counted. */
.macro watch name, number
	cmpb	$0, kofferdam_watched+\number(%rip)
	jne	\name\().ask
\name\().allowed:
.endm

/* Ask the monitor, which identifies the gate by return address. A refusal's result is in %rax. */
.macro ask name, register=rax
\name\().ask:
	push	%\register
	call	kofferdam_ask
	lea	8(%rsp), %rsp
	je	\name\().allowed
	return
.endm

/* Call, never jump: the gate's frame tells the monitor not to raise the callee. */
.macro helper_call name, target, slots, wide=0
	copy_arguments \slots
\name\().call:
	branch	call, \target, \wide
	drop_arguments \slots
	return
.endm

.macro helper_gate name, target, slots, number
function \name
	watch	\name, \number
	helper_call \name, \target, \slots
	ask	\name
.endm

/*
 * Code that runs without its compartment's rights came in before protection was switched on.
 * No entry gate would raise it again on its way out, so exit gates must not lower it.
 */
.macro borrow_gate name, target, slots, number
function \name
	watch	\name, \number
	if_not_own \target
	borrowed_call \name, \target, \slots
	ask	\name
.endm

/*
 * Pass the gate's number and the allocator to the monitor, in registers that carry no argument. The
 * number is always doubled, since an odd one can encode a sensitive sequence.
 */
.macro name_allocator target, number
	mov	$2 * \number, %r10d
	lea	\target(%rip), %r11
.endm

.macro heap_gate name, target, slots, number
function \name
	watch	\name, \number
	name_allocator \target, \number
	if_not_own kofferdam_allocate
	borrowed_call \name, kofferdam_allocate, \slots
	ask	\name
.endm

.macro borrowed_call name, target, slots, wide=0
	copy_arguments \slots
\name\().call:
	branch	call, \target, \wide
	drop_arguments \slots
	if_not_own resume
	return
.endm

.macro switch_gate name, target, slots, number
function \name
	watch	\name, \number
	if_not_own \target
	copy_arguments \slots
	call	depart
\name\().call:
	call	\target
	drop_arguments \slots
	jmp	resume
	ask	\name
.endm

.macro sort_call name, register, refused
	push	%\register
	call	kofferdam_sort_call
	cmpq	$VERDICT_HELPER, (%rsp)
	lea	8(%rsp), %rsp
	je	\name\().helper
	ja	\refused
.endm

.macro indirect_gate name, register, slots, wide, number
function \name
	cmp	$entries_start, %\register
	jb	1f
	cmp	$entries_end, %\register
	jae	1f
2:	branch	jmp, __x86_indirect_thunk_\register, \wide
1:	watch	\name, \number
	if_not_own 2b
	sort_call \name, \register, 3f
	borrowed_call \name, __x86_indirect_thunk_\register, \slots, \wide
3:	mov	$-EPERM, %rax
	return
	ask	\name, \register
function \name\().helper
	helper_call \name\().helper, __x86_indirect_thunk_\register, \slots, \wide
.endm
