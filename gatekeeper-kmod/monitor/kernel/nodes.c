// SPDX-License-Identifier: GPL-2.0
/* NUMA nodes: where a page or a CPU is, and which the page allocator would try. Any context. */
#include "kernel/nodes.h"

#define MASK_WORDS (SIZE__nodemask_scratch__mask1 / sizeof(ulong))

extern const ulong node_states[][MASK_WORDS];

u32 mempolicy_slab_node(void);
int __node_distance(int from, int to);

/* A page's node is in the top bits of its flags. The size of a zonelist gives MAX_NUMNODES. */
u32 kd_page_node(const union page *page)
{
	const ulong possible =
		(SIZE__zonelist / SIZE__zoneref - 1) / (SIZE__pglist_data__node_zones / SIZE__zone);

	return possible > 1 ? READ_ONCE(page->flags) >> (__builtin_clzl(possible) + 1) % 64 : 0;
}

/* The current CPU's node, which may have no memory. */
u32 kd_cpu_node(void)
{
	u32 node;

	asm volatile("mov %%gs:numa_node(%%rip), %0" : "=r"(node));
	return node < nr_node_ids ? node : 0;
}

static bool has(const ulong *mask, u32 node)
{
	return READ_ONCE(mask[node / 64]) >> node % 64 & 1;
}

/* Memory that can only hold movable pages does not count. */
bool kd_node_has_memory(u32 node)
{
	return has(node_states[ENUM__node_states__N_NORMAL_MEMORY], node);
}

static bool is_usable(u32 node)
{
#if OPTIONAL_SIZE__task_struct__mems_allowed
	if (!(preempt_count() & PREEMPT_NOT_TASK) &&
	    !has((void *)current_task()->bytes + OFFSET__task_struct__mems_allowed, node))
		return false;
#endif
	return kd_node_has_memory(node);
}

/*
 * The nearest usable node to `asked`; for NO_NODE, to the one that the task's memory policy picks.
 * Returns NO_NODE if no node will do.
 */
int kd_node_for(int asked, u32 gfp)
{
	u32 wanted = asked == NO_NODE ? mempolicy_slab_node() : (u32)asked;
	int nearest = NO_NODE;

	if (wanted >= nr_node_ids)
		return NO_NODE;
	if (is_usable(wanted))
		return wanted;
	for (u32 node = 0; node < nr_node_ids && !(gfp & GFP__THISNODE); node++)
		if (is_usable(node) &&
		    (nearest == NO_NODE ||
		     __node_distance(wanted, node) < __node_distance(wanted, nearest)))
			nearest = node;
	return nearest;
}
