/* SPDX-License-Identifier: GPL-2.0 */
/* Searches of all stacks that keep most of their work out of a stop of the CPUs. */
#pragma once

#include "monitor.h"

/* The task for which kd_await_none() last gave up. */
extern char kd_awaited_task[KD_NAME_SIZE];

void kd_survey_begin(struct kd_search *search);
void kd_survey_end(void);
void kd_peek_lingering(struct kd_search *search);

/* For those who go over the tasks themselves, while these run. */
union task_struct *kd_next_task(int *next);
bool kd_is_running(const union task_struct *task);
ulong kd_switches_of(const union task_struct *task);
