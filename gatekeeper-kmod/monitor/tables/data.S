/* SPDX-License-Identifier: GPL-2.0 */
/* The tables that were decided offline, and the gatekeeper's exports. */
#include "asm.h"
#include "pks/cpu.h"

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
object kd_homes
	.incbin	"homes.bin"
end kd_homes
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

/* The loader looks at the licence of the importer, and vendors' modules have any. */
.macro export name, value, gpl=0
.if \gpl && !KD_EXPORT_FLAGS
	export_row \name, \value, _gpl
.else
	export_row \name, \value
.endif
#if KD_EXPORT_FLAGS
	.section __kflagstab, "a"
	.byte	\gpl
#endif
.endm

.macro export_row name, value, suffix
	.section __ksymtab_strings, "a"
1:	.asciz	"\name"
2:	.byte	0
	.section __ksymtab\suffix, "a"
	.balign	4
	.long	\value - ., 1b - ., 2b - .
#if KD_MODVERSIONS
	.section __kcrctab\suffix, "a"
	.balign	4
	.long	KD_EXPORT_CRC
#endif
.endm

/* The loader bisects these, so keep them sorted. */
	export	kofferdam_allocate, kofferdam_allocate
	export	kofferdam_armed, kofferdam_armed
	export	kofferdam_ask, kofferdam_ask
	export	kofferdam_close, kofferdam_close, gpl=1
	export	kofferdam_copy, kofferdam_copy
	export	kofferdam_core, kofferdam_core
	export	kofferdam_cpu, gdt_page+KD_CPU_OFFSET
#if KD_STRICT
	export	kofferdam_depart, kofferdam_depart
	export	kofferdam_enter, kofferdam_enter
	export	kofferdam_enter_slowly, kofferdam_enter_slowly
#endif
	export	kofferdam_kpatch_changed, kofferdam_kpatch_changed, gpl=1
#if KD_STRICT
	export	kofferdam_leave, kofferdam_leave
#endif
	.irp	name, cr0, cr2, cr3, cr4, gdt, idt, ldt, tr
	export	kofferdam_load_\name, kofferdam_load_\name
	.endr
	export	kofferdam_may_store, kofferdam_may_store
#if KD_STRICT
	export	kofferdam_memcpy, kofferdam_memcpy
	export	kofferdam_memset, kofferdam_memset
#endif
	export	kofferdam_offer_policy, kofferdam_offer_policy, gpl=1
	export	kofferdam_open_code, kofferdam_open_code, gpl=1
#if KD_SEALS_TABLES
	export	kofferdam_open_sealed, kofferdam_open_sealed, gpl=1
#endif
	export	kofferdam_patched, kofferdam_patched
#if KD_STRICT
	export	kofferdam_resume, kofferdam_resume
	export	kofferdam_smashed, kofferdam_smashed
#endif
	export	kofferdam_sort_call, kofferdam_sort_call
#if KD_STRICT
	export	kofferdam_store, kofferdam_store
	export	kofferdam_strict, kofferdam_strict
#endif
	export	kofferdam_switch, kofferdam_switch
#if KD_TENANTS
	export	kofferdam_tenants, kofferdam_tenants
#endif
	export	kofferdam_watched, kofferdam_watched

	.section .modinfo, "a"
	.asciz	"description=Hardware compartments for kernel modules"
	.asciz	"depends="
