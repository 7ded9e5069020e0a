/* SPDX-License-Identifier: GPL-2.0 */
/* The ring of events, which kofferdam-ctl reads, and notices. */
#pragma once

#include "abi.h"
#include "kernel.h"

#define KD_RING_SIZE 256

/* A slot is complete while its event's sequence number is not 0. */
struct kd_ring_slot {
	/* With the task and the access, these identify repeats of the violation; see fold(). */
	ulong origin, subject;
	u32 key;
	/* The task to which irq_work is to send SIGKILL, or NULL. */
	const union task_struct *to_kill;
	struct kd_event event;
};

/* A non-zero value that differs between an NMI and the code that it has interrupted. */
static inline u64 kd_reporting_context(void)
{
	return (preempt_count() & PREEMPT_NMI) | 1;
}

void kd_events_init(void);
void kd_events_exit(void);
void kd_report_notice(const char text[KD_TEXT_SIZE]);
bool kd_is_reporting(void);
void kd_events_status(struct kd_status *status);
bool kd_get_event(struct kd_event *event);

/* For report/violations.c, which fills a slot in itself. */
struct kd_ring_slot *kd_ring_claim(enum kd_access access, ulong *sequence);
void kd_ring_publish(struct kd_ring_slot *slot, ulong sequence);
struct kd_ring_slot *kd_ring_slot(ulong sequence);
ulong kd_ring_last(void);
ulong kd_ring_last_read(void);

#define kd_notice(...)                                       \
	do {                                                 \
		char text_[KD_TEXT_SIZE];                    \
		snprintf(text_, sizeof(text_), __VA_ARGS__); \
		kd_report_notice(text_);                     \
	} while (0)
