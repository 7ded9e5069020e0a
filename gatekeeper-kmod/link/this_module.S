/* SPDX-License-Identifier: GPL-2.0 */
/* What modpost would generate: the module's own struct module, and its identity. */
#include "asm.h"

	.section .gnu.linkonce.this_module, "aw"
	.balign	64
object __this_module
	.org	OFFSET__module__name
	.asciz	KD_MODULE_NAME
	.org	OFFSET__module__init
	.quad	init_module
	.org	OFFSET__module__exit
	.quad	cleanup_module
	.org	SIZE__module
end __this_module

	.section .modinfo, "a"
	.ascii	"name="
	.asciz	KD_MODULE_NAME
	.ascii	"vermagic="
	.asciz	KD_VERMAGIC
	.asciz	"license=GPL"
	.asciz	"retpoline=Y"
	.ascii	"version="
	.asciz	KD_IDENTITY
