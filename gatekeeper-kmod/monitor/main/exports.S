/* SPDX-License-Identifier: GPL-2.0 */
/* The symbols that are exported to rewritten modules, copies, the kpatch and the policy module. */
#include "asm.h"
#include "pks/cpu.h"

/* The loader checks the importer's licence for GPL exports, and vendors' modules may have any. */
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
	export	kofferdam_check_helper, kofferdam_check_helper
	export	kofferdam_check_store, kofferdam_check_store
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
#if KD_VKEYS
	export	kofferdam_vkeys, kofferdam_vkeys
#endif
	export	kofferdam_watched, kofferdam_watched

	.section .modinfo, "a"
	.asciz	"description=Hardware compartments for kernel modules"
	.asciz	"depends="
