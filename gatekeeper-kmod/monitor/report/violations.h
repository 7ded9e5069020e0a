/* SPDX-License-Identifier: GPL-2.0 */
/* A violation, its report, and what follows it. */
#pragma once

#include "tables/domain.h"
#include "state/in_force.h"

struct kd_violation {
	/* NULL if the violation was not found by a trap. */
	struct pt_regs *regs;
	/* The domain that is held responsible. */
	struct kd_domain domain;
	/* For a key fault: the rights with which the access was tried. */
	u32 rights;
	u32 key;
	ulong source;
	/* For a doubtful access: the module address that led to it, and whether it is frequent. */
	ulong caller;
	bool is_hot;
	/* The size is known only for a strict compartment's access. */
	ulong address, size;
	/* For a doubtful write to data: the bytes on its page before the first closed one. */
	ulong room;
	/* The target's name, if the address does not give it; and optionally its module. */
	const char *target, *target_module;
	/* A buffer for a name of the address; and the callee that would have got the pointer. */
	char *place;
	const char *callee;
	/* Tells this violation from others at the same instruction, for folding. */
	ulong subject;
	/* The rule that was broken, and that rule's counter. */
	const struct kd_test *test;
	ulong *hits;
	/* The target's owner, if the key does not say. */
	const char *owner_name;
	enum kd_access access;
	enum kd_action action;
};

/* violations.c */
void kd_report(const struct kd_violation *violation);
bool kd_events_have_room(void);
void kd_violations_status(struct kd_status *status);

/* responses.c */
enum kd_action kd_action_for(enum kd_response response);
enum kd_action kd_response(const struct kd_rules *rules, struct kd_domain domain);
void kd_quarantine(struct kd_domain domain);
bool kd_is_quarantined(u32 compartment);
void kd_quarantine_review(void);
int kd_release(const char *name);
