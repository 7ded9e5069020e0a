/* SPDX-License-Identifier: GPL-2.0 */
/* NUMA nodes. Any context. */
#pragma once

#include "memory.h"

u32 kd_page_node(const union page *page);
u32 kd_cpu_node(void);
bool kd_node_has_memory(u32 node);
int kd_node_for(int asked, u32 gfp);
