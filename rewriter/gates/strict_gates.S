/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/*
 * The gates of a module at the strict level. They never write PKRS: the routines in the monitor's
 * strict/crossing.S change rights and stacks together. Each gate keeps its frame on %rbp, so that
 * the unwinder can get from one stack to the other. INDEX numbers the strict compartments.
 */
	.include "gates.S"

.macro frame
	push	%rbp
	mov	%rsp, %rbp
.endm

/* Copy the stack arguments from the stack that the gate was called on. */
.macro fetch_arguments slots
.if \slots
	unless_in_one_page \slots, bp, 16, 16
	.set	at, 8 * (\slots + 1)
	.rept	\slots
	pushq	at(%rbp)
	.set	at, at - 8
	.endr
8:
.endif
.endm

/* The table of gates must have a row at the start of the section. */
.macro strict_support
function start
	ud2
.endm

/*
 * kofferdam_strict is CORE while the strict level is on. The xchg takes this CPU's spare stack and
 * leaves that value in the slot, where it means "empty": only a stack's address is negative.
 */
.macro strict_entry_gate name, target, slots
	entry_start \name
	mov	kofferdam_strict(%rip), %r10d
	cmp	%r10d, %gs:kofferdam_cpu+CPU_DOMAIN(%rip)
	jne	2f
	xchg	%r10, %gs:kofferdam_cpu+CPU_SPARES+8*INDEX(%rip)
	test	%r10, %r10
	jns	2f
	frame
	call	kofferdam_enter
1:	fetch_arguments \slots
	call	\target
	jmp	kofferdam_leave
2:	if_own	\target
	frame
	mov	$INDEX, %r10d
	call	kofferdam_enter_slowly
	jmp	1b
.endm

/*
 * The monitor resumes at `departed`, which it finds by the gate's number and not by the return
 * address. So the checks that follow run however the gate was entered.
 */
.macro depart name, number, always_ask, register=rax
	frame
	pushq	$2 * \number
	call	kofferdam_depart
\name\().departed:
.if \always_ask
	vet	\register
.else
	cmpb	$0, kofferdam_watched+\number(%rip)
	jne	\name\().vet
.endif
\name\().vetted:
.endm

.macro vet register
	push	%\register
	call	kofferdam_ask
	lea	8(%rsp), %rsp
	jne	kofferdam_resume
.endm

.macro strict_call name, target, slots, wide=0
	fetch_arguments \slots
\name\().call:
	branch	call, \target, \wide
	drop_arguments \slots
	jmp	kofferdam_resume
.endm

.macro vet_if_watched name, always_ask
.if !\always_ask
\name\().vet:
	vet	rax
	jmp	\name\().vetted
.endif
.endm

.macro strict_switch_gate name, target, slots, number, always_ask
function \name
	if_not_own \name\().plain
	depart	\name, \number, \always_ask
	strict_call \name, \target, \slots
	vet_if_watched \name, \always_ask
\name\().plain:
	watch	\name, \number
	jmp	\target
	ask	\name
.endm

.macro strict_heap_gate name, target, slots, number, always_ask
function \name
	if_not_own \name\().plain
	depart	\name, \number, \always_ask
	name_allocator \target, \number
	strict_call \name, kofferdam_allocate, \slots
	vet_if_watched \name, \always_ask
\name\().plain:
	watch	\name, \number
	name_allocator \target, \number
	jmp	kofferdam_allocate
	ask	\name
.endm

/* The target moves to %r11, as it may be in %rbp, and is classified again once it cannot change. */
.macro strict_indirect_gate name, register, slots, wide, number
function \name
	cmp	$entries_start, %\register
	jb	1f
	cmp	$entries_end, %\register
	jae	1f
	branch	jmp, __x86_indirect_thunk_\register, \wide
1:	if_not_own \name\().helper
	sort_call \name, \register, 3f
	mov	%\register, %r11
	depart	\name, \number, 1, r11
	strict_call \name, __x86_indirect_thunk_r11, \slots, 1
3:	mov	$-EPERM, %rax
	return
function \name\().helper
	watch	\name\().helper, \number
	helper_call \name\().helper, __x86_indirect_thunk_\register, \slots, \wide
	ask	\name\().helper, \register
.endm
