/* SPDX-License-Identifier: GPL-2.0 */
/* The tables that were decided offline, and the room for moved code. */
#include "asm.h"

	.section .rodata
object kofferdam_sgt
	.incbin	"sgt.bin"
end_object kofferdam_sgt

object kd_function_buckets
	.incbin	"buckets.bin"
end kd_function_buckets

object kd_functions
	.incbin	"functions.bin"
end kd_functions

#if KD_BUILT_IN
object kd_function_modules
	.incbin	"function_modules.bin"
end kd_function_modules
#endif

#if KD_VIEWS
object kd_returns
	.incbin	"returns.bin"
end kd_returns
#endif

object kd_planned
	.incbin	"planned.bin"
end_object kd_planned

object kd_excuses
	.incbin	"excuses.bin"
end_object kd_excuses

/* The rewriter adds each module's gates, and their addresses here. */
object kd_attached_gates
	.fill	KD_MODULES + 1, 8, 0
end kd_attached_gates

#if KD_PKS
/* The rewriter adds the relocations and side tables of these two. */
	.section .moved.text, "ax"
	.globl	kd_moved, kd_moved_end
kd_moved:
	.incbin	"moved.bin"
kd_moved_end:
	int3

	.section .slots.text, "ax"
	.balign	KD_SLOT_BYTES
	/* So that the end of the section before does not share its address with a slot's first row. */
	.fill	KD_SLOT_BYTES, 1, 0xcc
	.globl	kd_slots
kd_slots:
	.fill	KD_SLOTS * KD_SLOT_BYTES, 1, 0xcc
	.size	kd_slots, . - kd_slots
#endif
