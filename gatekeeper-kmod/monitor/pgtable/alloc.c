// SPDX-License-Identifier: GPL-2.0
/*
 * Stand in for the page allocator in the functions that make page tables. Whenever the pool cannot
 * answer at once, the kernel's own allocator decides, with the caller's flags: whether there is
 * memory, and on which node. So nothing fails or waits for memory that would not on a stock kernel.
 */
#include "kernel/nodes.h"
#include "kernel/sleepers.h"
#include "pks/pages.h"
#include "heap/heap.h"
#include "heap/pools.h"
#include "pgtable/pgtable.h"

struct request {
	u32 gfp, order;
	enum kd_mark mark;
};

/* Has the task neither a memory policy, nor a cpuset that keeps it off this node? */
static bool allocates_from(u32 node __unused)
{
	const char *task __unused = current_task()->bytes;

#if OPTIONAL_SIZE__task_struct__mempolicy
	if (*(void **)(task + OFFSET__task_struct__mempolicy))
		return false;
#endif
#if OPTIONAL_SIZE__task_struct__mems_allowed
	return ((ulong *)(task + OFFSET__task_struct__mems_allowed))[node / 64] >> node % 64 & 1;
#else
	return true;
#endif
}

/*
 * Only a program's table, which is charged to it, is worth a key change on the spot. A table of the
 * kernel's may be for the very task that a key change would wait for.
 */
static bool may_retag(struct request request)
{
	return request.gfp & GFP__ACCOUNT && kd_may_retag(request.gfp);
}

static __attribute__((noinline)) union page *take_slowly(struct request request, u32 node)
{
	if (may_retag(request) && !kd_pgtable_pool_grow(node, request.order))
		return NULL;
	return kd_pgtable_pool_take(node, request.order, request.mark, true);
}

static union page *take(struct request request, u32 node)
{
	return kd_pgtable_pool_take(node, request.order, request.mark, false)
		       ?: take_slowly(request, node);
}

/* A table from this CPU's node. NULL if the pool has none, or only the kernel can pick the node. */
static union page *take_local(struct request request, bool names_node)
{
	u32 node = kd_cpu_node();

	if (!READ_ONCE(kd_pgtable_pool_on) || request.order >= KD_TABLE_ORDERS ||
	    (nr_node_ids > 1 && (names_node || !allocates_from(node))))
		return NULL;
	return take(request, node);
}

/* Swap the kernel's block for a pooled one of the same node, or else key it, now or later. */
static __attribute__((noinline)) union page *exchange(struct request request, union page *page)
{
	union page *keyed;
	long *users;

	if (!page || !READ_ONCE(kd_pgtable_pool_on) || request.order >= KD_TABLE_ORDERS)
		return page;
	if ((keyed = take(request, kd_page_node(page)))) {
		/* Free first, so that the two blocks are never charged together. */
		__free_pages(page, request.order);
		return kd_frames_issue(keyed, request.order, request.gfp);
	}
	users = kd_heap_enter();
	if (users && !(may_retag(request) &&
		       kd_retag_as_tables(page_address(page), 1 << request.order, request.mark)))
		kd_unkeyed_table_add((u64 *)page_address(page), request.order, request.mark);
	kd_heap_leave(users);
	return page;
}

/* A hook for each allocator that page tables come from, and each kind of table. They may sleep. */
#define TABLE_SOURCE(hook, source, mark, gives_address, takes_order, takes_node)                 \
	ulong source_of_##hook(u32 gfp, u32 order, int node, void *nodes, u32 how) asm(#source); \
	ulong kd_hook_##hook(u32 gfp, u32 order, int node, void *nodes, u32 how)                 \
	{                                                                                        \
		struct request request = { gfp, takes_order ? order : 0, mark };                 \
		union page *page;                                                                \
		kd_sleeper_enter();                                                              \
		if ((page = take_local(request, takes_node))) {                                  \
			page = kd_frames_issue(page, request.order, gfp);                        \
		} else {                                                                         \
			ulong result = source_of_##hook(gfp, order, node, nodes, how);           \
			page = result && gives_address ? page_at(result) : (union page *)result; \
			page = exchange(request, page);                                          \
		}                                                                                \
		kd_sleeper_leave();                                                              \
		return page && gives_address ? page_address(page) : (ulong)page;                 \
	}
KD_TABLE_SOURCES(TABLE_SOURCE)
