/* SPDX-License-Identifier: GPL-2.0 */
/* The part of a policy that is about views. rewriter/tables/views.py writes these layouts. */
#pragma once

#include "tables/sgt.h"

/* A function of vmlinux. It may call those of which it has the number, or a label, as a target. */
struct kd_node {
	/* Its ftrace site from _stext, or 0. */
	u32 site;
	/* KD_NODE_* */
	u32 traits;
	struct kd_rows targets, labels;
};

struct kd_system_call {
	char name[KD_CALL_NAME_SIZE];
	/* What it can reach besides the functions that all can. */
	struct kd_rows own;
};

/* All rows are of the policy's `listed`, but for `modules`. */
struct kd_program {
	char name[KD_NAME_SIZE], cgroup[KD_MAX_PATH];
	/* A hash of the path, or 0. */
	u64 executable;
	/* The tag is a hash of the name, so that a badge outlives a change of policy. */
	u32 tag, user, response, has_profile;
	/* What those modules can call, and what more that makes reachable. */
	struct kd_rows modules, callable, lent;
	/* Of each system call's bitmap of reached functions. The first is empty. */
	u16 bitmaps[KD_SYSTEM_CALLS];
};

struct kd_bitmap {
	u64 words[(KD_FUNCTIONS + 63) / 64];
};
