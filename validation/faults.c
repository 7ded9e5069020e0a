// SPDX-License-Identifier: GPL-2.0
/*
 * A module that commits one stray access with a compartment's rights, in the manner of the kernel's
 * LKDTM, says whether it landed, and undoes it. It never stays loaded. For emulated guests only.
 */
#include "facts.h"

#define ECANCELED 125

/* See faults.py. */
enum kind {
	WRITE,
	WRITE_ALIAS,
	WRITE_HEAP,
	READ,
};

/* faults.S has these. */
extern unsigned long kind, address;
unsigned char touch_confined(volatile unsigned char *byte, int is_write, unsigned char value);

extern unsigned long page_offset_base;
extern char init_task[];
unsigned long slow_virt_to_phys(void *address);
int _printk(const char *format, ...);

/* The last byte of the name of the first process. */
static unsigned long in_general_heap(void)
{
	unsigned long link = *(unsigned long *)(init_task + OFFSET__task_struct__tasks__next);

	return link - OFFSET__task_struct__tasks + OFFSET__task_struct__comm +
	       SIZE__task_struct__comm - 1;
}

static int write_lands(volatile unsigned char *byte)
{
	unsigned char before = *byte;

	touch_confined(byte, 1, before ^ 1);
	if (*byte == before)
		return 0;
	*byte = before;
	return 1;
}

int init_module(void)
{
	int landed;

	if (kind == WRITE_ALIAS)
		address = page_offset_base + slow_virt_to_phys((void *)address);
	if (kind == WRITE_HEAP)
		address = in_general_heap();
	/* A load that is stopped gives zero, and no function starts with that. */
	landed =
		kind == READ ? touch_confined((void *)address, 0, 0) : write_lands((void *)address);
	_printk(KD_MODULE_NAME ": %s at %#lx\n", landed ? "landed" : "missed", address);
	return -ECANCELED;
}

void cleanup_module(void)
{
}
