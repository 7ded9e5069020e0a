// SPDX-License-Identifier: GPL-2.0
/* Has anyone else put a tracer, a probe or a livepatch on the kernel? See kd_strict_traced. */
#include "kernel/kprobes.h"
#include "kernel/modules.h"
#include "heap/strict/private.h"
#include "rules/tracing.h"
#include "strict/strict.h"

extern union ftrace_ops *ftrace_ops_list, ftrace_list_end;
#if HAS__klp_ftrace_handler
extern char klp_ftrace_handler[];
#else
#define klp_ftrace_handler NULL
#endif

static bool is_ours(const void *address)
{
	return kd_module_of((ulong)address) == &__this_module;
}

/* Needs ftrace_lock. Ignores livepatches, which are recognised by their modules. */
static bool has_tracer(void)
{
	for (const union ftrace_ops *ops = ftrace_ops_list; ops != &ftrace_list_end;
	     ops = ops->next)
		if (!is_ours(ops) && (void *)ops->func != klp_ftrace_handler)
			return true;
	return false;
}

static bool is_others(const union kprobe *probe)
{
	return !is_ours(probe);
}

/* The three kd_tracers_notice_*() run before code is changed, under that subsystem's lock. */
void kd_tracers_notice_ftrace(void)
{
	if (has_tracer())
		WRITE_ONCE(kd_strict_traced, true);
}

void kd_tracers_notice_probe(void)
{
	if (!kd_is_probing())
		WRITE_ONCE(kd_strict_traced, true);
}

/* A tracer may have been waiting for this module. */
void kd_tracers_notice_module(const union module *module)
{
	if (kd_is_others_livepatch(module))
		WRITE_ONCE(kd_strict_traced, true);
	mutex_lock(&ftrace_lock);
	kd_tracers_notice_ftrace();
	mutex_unlock(&ftrace_lock);
}

/* Needs kd_lock. A tracer that has gone may still have a return address on a private stack. */
void kd_tracers_review(void)
{
	bool traced;

	kd_lock_kprobes();
	mutex_lock(&ftrace_lock);
	traced = kd_find_probe(is_others) || has_tracer();
	mutex_lock(&module_mutex);
	kd_list_for_each(module, const union module, &modules, list)
		traced |= module->state != ENUM__module_state__MODULE_STATE_UNFORMED &&
			  kd_is_others_livepatch(module);
	mutex_unlock(&module_mutex);
	WRITE_ONCE(kd_strict_traced, traced || (kd_strict_traced && !kd_stacks_are_idle()));
	mutex_unlock(&ftrace_lock);
	kd_unlock_kprobes();
}
