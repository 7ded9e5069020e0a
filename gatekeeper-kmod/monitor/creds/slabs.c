// SPDX-License-Identifier: GPL-2.0
/*
 * The pool's memory is slabs of the kernel's cred cache from which the monitor has allocated every
 * object. So nothing else shares their pages, though that cache is merged with others, and after a
 * revert the kernel can free the creds as usual. All of this sleeps, and needs the sealed key open.
 */
#include "kernel/nodes.h"
#include "pks/pages.h"
#include "creds/creds.h"

#define SMALLEST_BATCH 128
#define LARGEST_BATCH (1 << 13)

union task_memcg {
#if HAS__root_mem_cgroup
	MEMBER(task_struct, active_memcg, void *);
#endif
	char unused;
};

/* The objects of one slab that the monitor holds. */
struct slab_part {
	struct kd_cred_list creds;
	ulong start, size;
};

extern void *root_mem_cgroup;
void list_sort(void *data, struct list_head *list,
	       int (*compare)(void *, const struct list_head *, const struct list_head *));

static int compare(void *data __unused, const struct list_head *a, const struct list_head *b)
{
	kd_yield();
	return a > b;
}

/* Take the first slab's objects off a sorted list. */
static bool next_part(struct list_head *sorted, struct slab_part *part)
{
	const union page *slab;

	if (list_empty(sorted))
		return false;
	slab = head_page(page_at((ulong)sorted->next));
	*part = (struct slab_part){ .start = page_address(slab), .size = kd_slab_bytes(slab) };
	while (!list_empty(sorted) && (ulong)sorted->next - part->start < part->size) {
		union cred *cred = (void *)sorted->next - offsetof(union cred, link);

		list_del(&cred->link);
		kd_cred_push(&part->creds, cred);
	}
	return true;
}

static bool is_whole(const struct slab_part *part)
{
	return part->creds.count == part->size / cred_jar->size;
}

static void give_back(struct kd_cred_list *creds)
{
	for (union cred *cred; (cred = kd_cred_pop(creds)); kd_yield())
		kmem_cache_free(cred_jar, cred);
}

/* Charge the root cgroup: the task that happens to need a cred must not pay for them all. */
static bool allocate(struct list_head *creds, ulong wanted, u32 gfp, int node)
{
	union cred *cred;
#if HAS__root_mem_cgroup
	union task_memcg *task = (void *)current_task();
	void *group = task->active_memcg;

	task->active_memcg = root_mem_cgroup;
#endif
	for (; wanted && (cred = kmem_cache_alloc_node(cred_jar, gfp, node)); wanted--)
		list_add(&cred->link, creds);
#if HAS__root_mem_cgroup
	task->active_memcg = group;
#endif
	list_sort(NULL, creds, compare);
	return !wanted;
}

/* Key a whole slab and add it to the pool. Returns its node, or NO_NODE on failure. */
static int add_slab(struct slab_part *part)
{
	u32 node = kd_page_node(page_at(part->start));

	if (kd_retag(part->start, part->size, KD_KEY_SEALED)) {
		atomic_add(kd_sealed->objects, part->creds.count);
		kd_cred_pool_add(node, &part->creds);
		return node;
	}
	if (kd_retag(part->start, part->size, KD_KEY_HEAP))
		give_back(&part->creds);
	return NO_NODE;
}

/* The cache hands out its partial slabs first. Hold those objects until a whole slab comes. */
static int take(u32 gfp, int wanted_node, bool is_unbounded)
{
	struct kd_cred_list held = {};
	struct slab_part part;
	struct list_head creds;
	int found = NO_NODE;
	bool goes_on = true;

	for (ulong count = SMALLEST_BATCH; goes_on; count *= count < LARGEST_BATCH ? 4 : 1) {
		list_init(&creds);
		goes_on = allocate(&creds, count, gfp | GFP__ZERO | GFP__NOWARN, wanted_node) &&
			  (is_unbounded || count < LARGEST_BATCH);
		while (next_part(&creds, &part)) {
			bool is_adopted = kd_is_adopted_page(part.start);

			if (!is_adopted && is_whole(&part)) {
				int node = add_slab(&part);

				found = node != NO_NODE ? node : found;
				goes_on = false;
				continue;
			}
			/* Retire an adopted cred's neighbours: each write to one would fault. */
			for (union cred *cred; (cred = kd_cred_pop(&part.creds));)
				is_adopted ? kd_cred_retire(cred) : kd_cred_push(&held, cred);
		}
	}
	give_back(&held);
	return found;
}

/*
 * Add slabs to the pool, from `node` if it has free memory. Returns the node that they are on, or
 * NO_NODE. Never invokes the OOM killer, and does bounded work unless `is_unbounded`.
 */
int kd_cred_slabs_take(u32 node, bool is_unbounded)
{
	int found = take(GFP__THISNODE | GFP__KSWAPD_RECLAIM, node, is_unbounded);

	return found != NO_NODE ? found : take(GFP_KERNEL | GFP__NORETRY, NO_NODE, is_unbounded);
}

/* Free the whole slabs among `creds`. Puts the rest back in the pool, and returns how many. */
ulong kd_cred_slabs_return(u32 node, struct kd_cred_list *creds)
{
	struct slab_part part;
	struct list_head sorted;
	ulong left = 0;

	list_init(&sorted);
	for (union cred *cred; (cred = kd_cred_pop(creds));)
		list_add(&cred->link, &sorted);
	list_sort(NULL, &sorted, compare);
	while (next_part(&sorted, &part))
		if (!is_whole(&part)) {
			left += part.creds.count;
			kd_cred_pool_add(node, &part.creds);
		} else if (kd_retag(part.start, part.size, KD_KEY_HEAP)) {
			atomic_add(kd_sealed->objects, -part.creds.count);
			give_back(&part.creds);
		}
	return left;
}
