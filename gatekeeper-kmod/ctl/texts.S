/* SPDX-License-Identifier: MIT */
/* The files that install writes, and the table of invariants, as strings. */
.macro embed name, file
	.globl	\name
\name:
	.incbin	"\file"
	.byte	0
.endm

	.section .rodata
	embed	boot_script, boot/boot.sh
	embed	apply_unit, boot/apply.service
	embed	done_unit, boot/done.service
	embed	resumed_script, boot/resumed.sh
	embed	early_script, boot/early.sh
	embed	initramfs_tools_hook, boot/initramfs_tools.sh
	embed	dracut_module, boot/dracut.sh
	embed	invariants_json, invariants.json

	.section .note.GNU-stack, "", @progbits
