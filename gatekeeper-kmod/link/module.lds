/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Data belongs to the monitor by default, and fills whole pages so that it can have the monitor's
 * key. What the kernel must write (locks, list entries) is marked __core_writes.
 */
SECTIONS {
	/DISCARD/ : { *(.comment .eh_frame .note.gnu.property) }
	.text : { *(.text .text.*) }
	.rodata : ALIGN(4096) {
		kd_rodata_start = .;
		*(.rodata .rodata.*)
		. = ALIGN(4096);
		kd_rodata_end = .;
	}
	.modinfo : { KEEP(*(.modinfo)) }
	__ksymtab : { KEEP(*(__ksymtab)) }
	__ksymtab_gpl : { KEEP(*(__ksymtab_gpl)) }
	__kcrctab : { KEEP(*(__kcrctab)) }
	__kcrctab_gpl : { KEEP(*(__kcrctab_gpl)) }
	__kflagstab : { KEEP(*(__kflagstab)) }
	__ex_table : { KEEP(*(__ex_table)) }
	.data..core : { *(.data..core) }
	.data : ALIGN(4096) {
		kd_data_start = .;
		*(.data .data.* .bss .bss.* COMMON)
		. = ALIGN(4096);
		kd_data_end = .;
	}
}
