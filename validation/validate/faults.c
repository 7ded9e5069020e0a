// SPDX-License-Identifier: GPL-2.0
/*
 * A module that makes one stray access with a compartment's rights, like the kernel's
 * LKDTM, says whether it landed, and undoes it. It never stays loaded. For emulated guests only.
 */
#include "facts.h"

#define ECANCELED 125
#define IRQ_WORK_HARD_IRQ 0x08
#define FRAME 0xffffffffff000UL
#define UNUSED_ROOT_ENTRY 100

/* The numbers of Kind in faults.py. */
enum kind {
	WRITE,
	WRITE_ALIAS,
	WRITE_HEAP,
	READ,
	WRITE_IN_INTERRUPT,
	WRITE_TABLE,
	WRITE_CRED,
};

/* The module's parameters and routines, which faults.S defines. */
extern unsigned long kind, address;
unsigned char touch_confined(volatile unsigned char *byte, int is_write, unsigned char value);

extern unsigned long page_offset_base;
extern char init_task[];
unsigned long slow_virt_to_phys(void *address);
void irq_work_queue(void *work);
void irq_work_sync(void *work);
int _printk(const char *format, ...);

static unsigned long first_process(void)
{
	return *(unsigned long *)(init_task + OFFSET__task_struct__tasks__next) -
	       OFFSET__task_struct__tasks;
}

/* The last byte of the first process's name. */
static unsigned long in_general_heap(void)
{
	return first_process() + OFFSET__task_struct__comm + SIZE__task_struct__comm - 1;
}

/* The first process's saved group ID, which nothing looks at meanwhile. */
static unsigned long in_cred(void)
{
	return *(unsigned long *)(first_process() + OFFSET__task_struct__cred) + OFFSET__cred__sgid;
}

/* In the root table, a byte of an entry that no program uses, and that is not present. */
static unsigned long in_page_table(void)
{
	unsigned long root;

	asm volatile("mov %%cr3, %0" : "=r"(root));
	return page_offset_base + (root & FRAME) + UNUSED_ROOT_ENTRY * sizeof(root) + 2;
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

static volatile int landed;

static void write_now(void *work __attribute__((unused)))
{
	landed = write_lands((void *)address);
}

/* This CPU interrupts itself. */
static void write_in_interrupt(void)
{
	static char work[SIZE__irq_work] __attribute__((aligned(8)));

	*(void **)(work + OFFSET__irq_work__func) = write_now;
	*(volatile int *)(work + OFFSET__irq_work__node__u_flags) = IRQ_WORK_HARD_IRQ;
	irq_work_queue(work);
	irq_work_sync(work);
}

int init_module(void)
{
	if (kind == WRITE_ALIAS)
		address = page_offset_base + slow_virt_to_phys((void *)address);
	if (kind == WRITE_HEAP)
		address = in_general_heap();
	if (kind == WRITE_CRED)
		address = in_cred();
	if (kind == WRITE_TABLE)
		address = in_page_table();
	/* A load that is stopped gives zero, and no function starts with that. */
	if (kind == READ)
		landed = touch_confined((void *)address, 0, 0);
	else if (kind == WRITE_IN_INTERRUPT)
		write_in_interrupt();
	else
		write_now(0);
	_printk(KD_MODULE_NAME ": %s at %#lx\n", landed ? "landed" : "missed", address);
	return -ECANCELED;
}

void cleanup_module(void)
{
}
