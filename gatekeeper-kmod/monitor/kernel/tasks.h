/* SPDX-License-Identifier: GPL-2.0 */
/* Searches of all tasks and their stacks. */
#pragma once

#include "abi.h"
#include "x86/insn.h"

#define KD_DEEPEST_TRACE 256

struct kd_sgt_module;

struct kd_search {
	bool (*is_at)(const struct kd_search *search, ulong address);
	const struct kd_sgt_module *module;
	u32 tag;
	/* How many tasks were found, and the name of the first. */
	u32 count;
	char first[KD_NAME_SIZE];
};

#define KD_IS_AFTER(site) address == (ulong)(site) + BRANCH_SIZE ||

void kd_search_tasks(struct kd_search *search,
		     bool (*matches)(union task_struct *task, const struct kd_search *search));
int kd_stop_machine(int (*function)(void *), void *data);
bool kd_is_unhooked(bool is_after_site, ulong address);
bool kd_await_none(bool (*is_at)(const struct kd_search *search, ulong address), u32 rounds);
void kd_find_runnable(struct kd_search *search);
void kd_find_any(struct kd_search *search);

/* The task for which kd_await_none() last gave up. */
extern char kd_awaited_task[KD_NAME_SIZE];

/* These do most of their work without stop_machine(). */
void kd_search_slowly(struct kd_search *search,
		      bool (*matches)(union task_struct *task, const struct kd_search *search));
bool kd_sleeps_at(union task_struct *task, const struct kd_search *search);
void kd_find_exactly(struct kd_search *search);
void kd_survey_begin(struct kd_search *search);
void kd_survey_end(void);

/* For callers that iterate over running tasks themselves. */
void kd_name_task(char name[KD_NAME_SIZE], const union task_struct *task);
union task_struct *kd_next_task(int *next);
bool kd_is_running(const union task_struct *task);
ulong kd_switches_of(const union task_struct *task);
