/* SPDX-License-Identifier: GPL-2.0 */
/* The handler of NMIs while all CPUs are stopped; see sites.c. */
#include "asm.h"
#include "pks/cpu.h"

	.text

/* Takes NMIs while the entry text is being patched. GS is the kernel's: all CPUs are stopped. */
global_function kd_parked_nmi
	endbr64
	movb	$1, CPU(KD_CPU_NMI_PENDING)
	iretq
end kd_parked_nmi
