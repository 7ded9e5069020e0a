/* SPDX-License-Identifier: GPL-2.0 */
/* Macros for the assembly files. ORC is derived from the code, so use %rbp only for a frame. */
#pragma once

#include "facts.h"

#define QUOTE(expression) #expression

/* clang-format off */
.macro return
#if KD_RETURN_THUNK
	jmp	__x86_return_thunk
#else
	ret
	int3
#endif
.endm

/* A return that call depth tracking skips: its thunk needs %gs and changes the flags. */
.macro return_plainly
#if HAS__thunks_initialized
	pushf
	cmpb	$0, thunks_initialized(%rip)
	je	.Luntracked\@
	popf
	ret
	int3
.Luntracked\@:
	popf
#endif
	return
.endm

.macro function name
	.balign	16, 0xcc
	.type	\name, @function
\name:
.endm

.macro global_function name
	.globl	\name
	function \name
.endm

.macro end name
	.size	\name, . - \name
.endm

/* For ORC: the caller's %rsp is now `depth` bytes up, or if `framed` just above %rbp's frame. */
.macro unwind_hint depth
hint.\depth\().\@:
.endm

.macro object name
	.globl	\name
	.type	\name, @object
	.balign	8
\name:
.endm

.macro end_object name
	.size	\name, . - \name
	.globl	\name\()_end
\name\()_end:
.endm
	      /* clang-format on */
