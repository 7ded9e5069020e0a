// SPDX-License-Identifier: GPL-2.0-or-later OR MIT
/*
 * A QEMU plugin that counts how often each block of the guest's code runs, between the two marks
 * of measure.c. The guest needs no help and cannot tell. counting.py reads what it writes.
 */
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "marks.h"

#define LONGEST_INSTRUCTION 15
#define NO_REGISTERS 0

/* Distributions do not ship QEMU's header. QEMU_RELEASE is 100 times the major plus the minor. */
struct translation;
struct instruction;
typedef void (*callback)(unsigned int cpu, void *data);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*)(uint64_t, struct translation *));
void qemu_plugin_register_vcpu_tb_exec_cb(struct translation *, callback, int flags, void *data);
void qemu_plugin_register_vcpu_insn_exec_cb(struct instruction *, callback, int flags, void *data);
size_t qemu_plugin_tb_n_insns(const struct translation *);
uint64_t qemu_plugin_tb_vaddr(const struct translation *);
struct instruction *qemu_plugin_tb_get_insn(const struct translation *, size_t index);
size_t qemu_plugin_insn_size(const struct instruction *);
#if QEMU_RELEASE >= 901
size_t qemu_plugin_insn_data(const struct instruction *, void *to, size_t size);
#else
const void *qemu_plugin_insn_data(const struct instruction *);
#endif

int qemu_plugin_version = QEMU_RELEASE >= 900 ? 2 : 1;

enum {
	FOLLOWS_PKRS_WRITE = 1,
	LOADS_CR3 = 2,
	/* The row is for one stop of the CPUs, and `runs` is how many instructions that took. */
	IS_STOP = 4,
};

/* A row of the output. A row of zeros ends a window. */
struct row {
	uint64_t address, runs;
	uint32_t instructions, flags;
};

static struct block {
	struct row row;
	struct block *next;
} *blocks;

static FILE *output;
/* A stop lasts from this address until code runs in this range. Both are for a guest with one CPU.
 */
static uint64_t stop_start, stopper_start, stopper_end;
static struct row stop = { .flags = IS_STOP };
static bool is_in_window;

static void count(unsigned int cpu, void *block)
{
	struct row *row = &((struct block *)block)->row;

	row->runs++;
	if (stop.runs && row->address - stopper_start < stopper_end - stopper_start) {
		if (is_in_window)
			fwrite(&stop, sizeof(stop), 1, output);
		stop.runs = 0;
	} else if (stop.runs || (stop_start && row->address == stop_start)) {
		stop.runs += row->instructions;
	}
}

static void begin(unsigned int cpu, void *unused)
{
	for (struct block *block = blocks; block; block = block->next)
		block->row.runs = 0;
	is_in_window = true;
}

static void end(unsigned int cpu, void *unused)
{
	for (const struct block *block = blocks; block; block = block->next)
		if (block->row.runs)
			fwrite(&block->row, sizeof(block->row), 1, output);
	fwrite(&(struct row){}, sizeof(struct row), 1, output);
	fflush(output);
	is_in_window = false;
}

static void read_code(const struct instruction *instruction, uint8_t code[LONGEST_INSTRUCTION])
{
	size_t size = qemu_plugin_insn_size(instruction);

	memset(code, 0, LONGEST_INSTRUCTION);
	size = size < LONGEST_INSTRUCTION ? size : LONGEST_INSTRUCTION;
#if QEMU_RELEASE >= 901
	qemu_plugin_insn_data(instruction, code, size);
#else
	memcpy(code, qemu_plugin_insn_data(instruction), size);
#endif
}

static bool loads_cr3(const uint8_t *code)
{
	code += (*code & 0xf0) == 0x40;
	return code[0] == 0x0f && code[1] == 0x22 && (code[2] >> 3 & 7) == 3;
}

static void translated(uint64_t id, struct translation *translation)
{
	/* A wrmsr ends its block, and this comparison follows each write of PKRS and no other. */
	static const uint8_t check[] = { 0x81, 0xf9, 0xe1, 0x06, 0x00, 0x00 };
	static const uint8_t first[] = { MARK_BEGIN }, last[] = { MARK_END };
	struct block *block = calloc(1, sizeof(*block));

	if (!block)
		abort();
	block->row.address = qemu_plugin_tb_vaddr(translation);
	block->row.instructions = qemu_plugin_tb_n_insns(translation);
	block->next = blocks;
	blocks = block;
	qemu_plugin_register_vcpu_tb_exec_cb(translation, count, NO_REGISTERS, block);
	for (size_t i = 0; i < block->row.instructions; i++) {
		struct instruction *instruction = qemu_plugin_tb_get_insn(translation, i);
		uint8_t code[LONGEST_INSTRUCTION];

		read_code(instruction, code);
		if (!i && !memcmp(code, check, sizeof(check)) && (int64_t)block->row.address < 0)
			block->row.flags |= FOLLOWS_PKRS_WRITE;
		if (loads_cr3(code))
			block->row.flags |= LOADS_CR3;
		if (!memcmp(code, first, sizeof(first)))
			qemu_plugin_register_vcpu_insn_exec_cb(instruction, begin, NO_REGISTERS,
							       NULL);
		if (!memcmp(code, last, sizeof(last)))
			qemu_plugin_register_vcpu_insn_exec_cb(instruction, end, NO_REGISTERS,
							       NULL);
	}
}

/* The arguments are output=FILE, and perhaps stops=START:STOPPER_START:STOPPER_END. */
int qemu_plugin_install(uint64_t id, const void *info, int total, char **arguments)
{
	const char *value = total ? strchr(*arguments, '=') : NULL;

	if (!value || !(output = fopen(value + 1, "w")))
		return 1;
	if (total > 1 && sscanf(arguments[1], "stops=%lx:%lx:%lx", &stop_start, &stopper_start,
				&stopper_end) != 3)
		return 1;
	qemu_plugin_register_vcpu_tb_trans_cb(id, translated);
	return 0;
}
