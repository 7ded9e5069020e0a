// SPDX-License-Identifier: GPL-2.0
/*
 * The kernel clears CPU buffers with a VERW whose operand lies in its text. It does so on its last
 * steps to user mode, where no fault can be handled, and KVM does with the guest's CR2 loaded.
 * Which of those instructions exist is decided at boot or at load, so they are found in the live
 * bytes, and pointed at a copy of the operand. With page-table isolation the operand has no key.
 */
#include "pks/cpu.h"
#include "text/adapt.h"

#define VERW_OPCODE_SIZE 3
#define VERW_SIZE 7
#define KERNEL_DS 0x18

static const u16 copy = KERNEL_DS;

#if HAS__x86_verw_sel
extern const u16 x86_verw_sel;
static const u16 *const original = &x86_verw_sel;
#else
static const u16 *const original = NULL;
#endif

struct retarget {
	u8 *code;
	const u16 *to;
};

static u8 *find_verw(u8 *code, const u8 *end, const u16 *operand)
{
	for (; original && !kd_has_pti && code + VERW_SIZE <= end; code++)
		if (code[0] == 0x0f && code[1] == 0x00 && code[2] == 0x2d &&
		    code + VERW_SIZE + *(s32 *)(code + VERW_OPCODE_SIZE) == (const u8 *)operand)
			return code;
	return NULL;
}

/* All CPUs stopped. */
static int retarget(void *data)
{
	const struct retarget *verw = data;
	s32 distance = (const u8 *)verw->to - verw->code - VERW_SIZE;
	/* This may run in another task than the one that has the code key open. */
	u32 previous = kofferdam_open_code();

	text_poke(verw->code + VERW_OPCODE_SIZE, &distance, sizeof(distance));
	kofferdam_close(previous);
	return 0;
}

/* All CPUs stopped, with NMIs held off. */
void kd_verw_in_entry_text(bool on)
{
	struct retarget verw = { (u8 *)__entry_text_start, on ? &copy : original };

	while ((verw.code = find_verw(verw.code, (u8 *)__entry_text_end, on ? original : &copy)))
		retarget(&verw);
}

/* Needs the CPU hotplug lock, and the module must stay loaded. */
void kd_verw_in_module(const union module *module, bool on)
{
	struct retarget verw = { *(u8 **)(module->bytes + KD_MODULE_TEXT_BASE),
				 on ? &copy : original };
	const u8 *end = verw.code + *(u32 *)(module->bytes + KD_MODULE_TEXT_SIZE);
	u32 previous = kofferdam_open_code();

	while ((verw.code = find_verw(verw.code, end, on ? original : &copy))) {
		mutex_lock(&text_mutex);
		stop_machine_cpuslocked(retarget, &verw, NULL);
		kick_all_cpus_sync();
		mutex_unlock(&text_mutex);
	}
	kofferdam_close(previous);
}

/* Needs kd_lock, so that a module which is still being loaded waits for its turn. */
void kd_verw_in_modules(bool on)
{
	cpus_read_lock();
	mutex_lock(&module_mutex);
	kd_list_for_each(module, const union module, &modules, list)
		if (module->state != ENUM__module_state__MODULE_STATE_UNFORMED)
			kd_verw_in_module(module, on);
	mutex_unlock(&module_mutex);
	cpus_read_unlock();
}
