/* SPDX-License-Identifier: MIT */
/* The files that install writes, as strings. */
.macro embed name, file
	.globl	\name
\name:
	.incbin	"\file"
	.byte	0
.endm

	.section .rodata
	embed	boot_script, boot.sh
	embed	apply_unit, boot_apply.service
	embed	done_unit, boot_done.service
	embed	resumed_script, boot_resumed.sh
	embed	early_script, boot_early.sh
	embed	initramfs_tools_hook, boot_initramfs_tools.sh
	embed	dracut_module, boot_dracut.sh

	.section .note.GNU-stack, "", @progbits
