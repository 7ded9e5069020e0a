// SPDX-License-Identifier: GPL-2.0
/*
 * The slab caches whose pages come from a pool: a set for each compartment's kmalloc, and those
 * that its modules make.
 */
#include "kernel/nodes.h"
#include "kernel/sleepers.h"
#include "state/loaded.h"
#include "heap/heap.h"
#include "heap/pools.h"
#include "heap/strict/private.h"

#define PREFIX "kofferdam-"
/* A cache's row in `table` is within this many of the one that it hashes to. */
#define WINDOW 8
#define ORDER_SHIFT 16
/* The most caches that one revert destroys. */
#define REAPED (1 << KD_CACHE_BITS)
/* A compartment can have two sets of caches. */
#define TABLE_BITS (KD_CACHE_BITS + 1)

#if OPTIONAL___slab_flag_bits___SLAB_SKIP_KFENCE >= 0
#define SLAB_SKIP_KFENCE (1u << OPTIONAL___slab_flag_bits___SLAB_SKIP_KFENCE)
#else
/* For kernels whose flags are macros, and so not in BTF. */
#define SLAB_SKIP_KFENCE (HAS____kfence_alloc ? 0x20000000 : 0)
#endif

union kmem_cache_args {
	BYTES(OPTIONAL_SIZE__kmem_cache_args);
	/* The first four members. */
	struct {
		u32 align, useroffset, usersize;
	};
};

extern struct list_head slab_caches;
extern union mutex slab_mutex;

union kmem_cache *__kmem_cache_create_args(const char *name, u32 size, union kmem_cache_args *args,
					   u32 flags);
union kmem_cache *kmem_cache_create_usercopy(const char *name, u32 size, u32 align, u32 flags,
					     u32 user_offset, u32 user_size, ulong constructor);
int kmem_cache_shrink(union kmem_cache *cache);
void kmem_cache_destroy(union kmem_cache *cache);
int slab_unmergeable(union kmem_cache *cache);
/* The node is the last of its three or four arguments. */
void *allocate_slab(union kmem_cache *cache, u32 gfp, int third, int fourth);

static const u16 sizes[] = { 16, 32, 64, 96, 128, 192, 256, 512, 1024, 2048, 4096, 8192 };
static union kmem_cache *kmalloc_sets[KD_HEAPS][ARRAY_SIZE(sizes)];
/* A strict compartment could not write an object of the kernel's own caches for the DMA zone. */
static union kmem_cache *dma_sets[KD_STRICT ? KD_KEYS : 1][ARRAY_SIZE(sizes)];

/* The caches that pools serve. `cache` and `heap` are 0 if free; kmalloc's have no `module`. */
static struct served {
	ulong cache;
	const struct kd_sgt_module *module;
	/* For a strict module's cache: the tag of the first function that allocated from it. */
	u8 tag;
	u16 heap;
} table[(1 << TABLE_BITS) + WINDOW];

static struct served *window_of(const union kmem_cache *cache)
{
	return &table[hash_address((ulong)cache, TABLE_BITS)];
}

/* Any context. `cache` may be any pointer: it is not dereferenced. */
static struct served *find(const union kmem_cache *cache)
{
	kd_for_each(row, window_of(cache), window_of(cache) + WINDOW)
		if (cache && READ_ONCE(row->cache) == (ulong)cache)
			return row;
	return NULL;
}

/* If the table has no room, the cache stays in the general heap, and status shows that. */
static void serve(union kmem_cache *cache, u32 heap, const struct kd_sgt_module *module)
{
	u32 previous = kd_open(KD_RIGHTS_MONITOR);

	kd_for_each(row, window_of(cache), window_of(cache) + WINDOW) {
		ulong none = 0;

		if (__atomic_compare_exchange_n(&row->cache, &none, (ulong)cache, false,
						__ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
			WRITE_ONCE(row->module, module);
			WRITE_ONCE(row->tag, 0);
			WRITE_ONCE(row->heap, heap);
			break;
		}
	}
	kofferdam_close(previous);
}

static void drop(struct served *row)
{
	kd_set(row->module, NULL);
	kd_set(row->heap, 0);
	kd_set(row->cache, 0);
}

/* kmalloc caches get the smallest slabs, to save memory; others do if the pool has no larger. */
static struct kd_offer *offer_slab(const union kmem_cache *cache, const struct served *row, u32 gfp,
				   int asked)
{
	u32 heap = READ_ONCE(row->heap), order = cache->oo >> ORDER_SHIFT;
	u32 least = cache->min >> ORDER_SHIFT;
	int node = kd_node_for(asked, gfp);
	union page *page = NULL;

	if (node == NO_NODE || cache->allocflags & GFP_PLACED)
		return NULL;
	if (READ_ONCE(row->module) && order > least && order <= KD_POOL_ORDER)
		page = kd_pool_take(heap, node, order);
	return page ? kd_offer(page, order) : kd_offer(kd_pool_get(heap, node, least, gfp), least);
}

void *kd_hook_allocate_slab(union kmem_cache *cache, u32 gfp, int third, int fourth)
{
	const struct served *row = find(cache);
	int node = ARGUMENTS__allocate_slab == 3 ? third : fourth;
	u32 key = row ? kd_heap_key(READ_ONCE(row->heap)) : 0;
	long *users = READ_ONCE(kd_private_keys[key]) ? kd_heap_enter() : NULL;
	struct kd_offer *offer = users ? offer_slab(cache, row, gfp, node) : NULL;
	union page *slab;

	kd_sleeper_enter();
	slab = allocate_slab(cache, gfp, third, fourth);
	kd_offer_end(offer);
	if (users && slab && kd_is_strict_key(key) &&
	    kd_owner_at(page_address(slab)) == KD_KEY_HEAP)
		kd_unkeyed_add(page_address(slab), kd_slab_bytes(slab), kd_open_key(key));
	kd_heap_leave(users);
	kd_sleeper_leave();
	return slab;
}

/* Two caches that are not merged cannot have one name. */
static bool is_taken(const char *name)
{
	bool taken = false;

	mutex_lock(&slab_mutex);
	kd_list_for_each(cache, union kmem_cache, &slab_caches, list)
		taken |= !strcmp(cache->name, name);
	mutex_unlock(&slab_mutex);
	return taken;
}

/* As with the kernel's own, objects are aligned as their size is, and can be copied to users. */
static union kmem_cache *create(const char *compartment, const char *use, u32 size)
{
	char name[KD_TEXT_SIZE];
	u32 generation = 0;

	/* The caches of an earlier apply keep their names for as long as they have objects. */
	do
		snprintf(name, sizeof(name), PREFIX "%s%s-%u.%u", compartment, use, size,
			 generation++);
	while (is_taken(name));
#if HAS____kmem_cache_create_args
	union kmem_cache_args args = { .bytes = {} };

	args.align = size & -size;
	args.usersize = size;
	return __kmem_cache_create_args(name, size, &args,
					1u << OPTIONAL___slab_flag_bits___SLAB_NO_MERGE);
#else
	return kmem_cache_create_usercopy(name, size, size & -size, 0, 0, size, 0);
#endif
}

static bool is_single(union kmem_cache *cache)
{
	return cache->refcount == 1 && slab_unmergeable(cache);
}

static void complete_set(union kmem_cache **set, u32 heap, const char *use, u32 zone)
{
	u32 key = kd_heap_key(heap);

	for (u32 i = 0; i < ARRAY_SIZE(sizes); i++) {
		union kmem_cache *cache;

		if (set[i] || (kd_is_private_key(key) && sizes[i] < KD_TAG_GRAIN) ||
		    !(cache = create(kd_compartment_of_owner(key)->name, use, sizes[i])))
			continue;
		if (!is_single(cache)) {
			kmem_cache_destroy(cache);
			continue;
		}
		/* reap() would miss an object that KFENCE placed. No caller may pass this flag. */
		cache->flags |= SLAB_SKIP_KFENCE;
		cache->allocflags |= zone;
		serve(cache, heap, NULL);
		kd_set(set[i], cache);
	}
}

/* Make those of a heap's kmalloc caches that it lacks. Needs kd_lock. */
void kd_caches_create(const struct kd_sgt_compartment *compartment, u32 heap)
{
	char use[sizeof("-dma-group4294967295")] = "-dma";
	char *plain = use + strlen(use);
	u32 key = kd_heap_key(heap), room = use + sizeof(use) - plain;

	if (heap != key)
		snprintf(plain, room, "-closed");
	else if (key > compartment->open_key)
		snprintf(plain, room, "-group%u", key);
	else if (key > compartment->key)
		snprintf(plain, room, "-shared");
	complete_set(kmalloc_sets[heap], heap, plain, 0);
	if (kd_is_strict(compartment->rights) && !kd_is_private_key(key))
		complete_set(dma_sets[key], heap, use, GFP__DMA);
}

/* A heap's kmalloc cache for this size and zone, or NULL. */
union kmem_cache *kd_cache_for(u32 heap, ulong size, u32 gfp)
{
	u32 key = kd_heap_key(heap), i = 0;
	union kmem_cache **set = kmalloc_sets[heap];

	if (gfp & GFP__DMA && (!KD_STRICT || key >= KD_KEYS))
		return NULL;
	if (gfp & GFP__DMA)
		set = dma_sets[kd_open_key(key)];
	/* Each object needs its own tag, in an audit too. */
	if (size < KD_TAG_GRAIN && (kd_is_private_key(key) || kd_audits_strict_key(key)))
		size = KD_TAG_GRAIN;
	while (i < ARRAY_SIZE(sizes) && sizes[i] < size)
		i++;
	return i < ARRAY_SIZE(sizes) ? load_acquire(set[i]) : NULL;
}

/*
 * A module is making a cache, which must not be merged with the kernel's. This changes the
 * arguments to that end, or else makes the cache itself.
 */
union kmem_cache *kd_cache_unmerged(const struct kd_sgt_exit *exit, ulong *arguments)
{
	const char *name = (const char *)arguments[0];

	if (!name || is_taken(name))
		return NULL;
#if OPTIONAL___slab_flag_bits___SLAB_NO_MERGE >= 0
	if (exit->flags != KD_NO_ARGUMENT)
		arguments[exit->flags] |= 1u << OPTIONAL___slab_flag_bits___SLAB_NO_MERGE;
#else
	/* Lacking SLAB_NO_MERGE, a constructor prevents merging, as does a usercopy region. */
	if (exit->subject != KD_NO_ARGUMENT && !arguments[exit->subject])
		return kmem_cache_create_usercopy(name, arguments[1], arguments[2],
						  arguments[exit->flags], 0, 1, 0);
#endif
	return NULL;
}

/* No pool can serve a cache for the DMA zones, but a strict module must be able to write it. */
void kd_cache_adopt(union kmem_cache *cache, const struct kd_sgt_module *row)
{
	const struct kd_sgt_compartment *owner = kd_compartment_of(row);

	if (is_single(cache) && (!(cache->allocflags & GFP_PLACED) || kd_has_strict_level(row)) &&
	    !find(cache))
		serve(cache, cache->size < KD_TAG_GRAIN ? owner->open_key : owner->key, row);
}

static bool region_has(const union module *module, u32 base, u32 size, const void *bytes,
		       ulong length, u32 step)
{
	const u8 *start = *(u8 **)(module->bytes + base),
		 *end = start + *(u32 *)(module->bytes + size);

	for (; start && start + length <= end; start += step)
		if (*start == *(const u8 *)bytes && !memcmp(start, bytes, length))
			return true;
	return false;
}

static bool module_has(const union module *module, const void *bytes, ulong length, u32 step)
{
#define SEARCH(base, size) region_has(module, base, size, bytes, length, step) ||
	return KD_MODULE_REGIONS(SEARCH) false;
}

/* Adopt a module's earlier caches, known by its holding their address and name. Needs kd_lock. */
void kd_caches_adopt(const struct kd_sgt_module *row)
{
	const union module *module = kd_loaded(row)->module;
	u32 previous = kofferdam_open_code();

	mutex_lock(&module_mutex);
	mutex_lock(&slab_mutex);
	kd_list_for_each(cache, union kmem_cache, &slab_caches, list)
		if (is_single(cache) && !find(cache) &&
		    module_has(module, &cache, sizeof(cache), sizeof(cache)) &&
		    module_has(module, cache->name, strlen(cache->name) + 1, 1))
			kd_cache_adopt(cache, row);
	mutex_unlock(&slab_mutex);
	mutex_unlock(&module_mutex);
	kofferdam_close(previous);
}

void kd_cache_forget(const union kmem_cache *cache)
{
	struct served *row = find(cache);

	if (row)
		drop(row);
}

/* Forget the caches that a module has left behind, or that other code has destroyed for it. */
void kd_caches_forget(const struct kd_sgt_module *module)
{
	kd_for_each(row, table, table + ARRAY_SIZE(table))
		if (row->module == module)
			drop(row);
}

/* Destroy each of the monitor's caches, from this apply or an earlier one, that is empty. */
static void reap(void)
{
	static union kmem_cache *ours[REAPED] __core_writes;
	u32 count = 0, empty = 0;

	mutex_lock(&slab_mutex);
	kd_list_for_each(cache, union kmem_cache, &slab_caches, list)
		if (count < REAPED && !strncmp(cache->name, PREFIX, sizeof(PREFIX) - 1))
			ours[count++] = cache;
	mutex_unlock(&slab_mutex);
	kd_for_each(cache, ours, ours + count)
		if (!kmem_cache_shrink(*cache))
			ours[empty++] = *cache;
	/* Wait for any task that is still freeing the last object. */
	if (empty)
		synchronize_rcu_tasks();
	kd_for_each(cache, ours, ours + empty)
		kmem_cache_destroy(*cache);
}

/* Call once nothing allocates from the caches any more, and no page has a key. */
void kd_caches_dissolve(void)
{
	memset(table, 0, sizeof(table));
	memset(kmalloc_sets, 0, sizeof(kmalloc_sets));
	memset(dma_sets, 0, sizeof(dma_sets));
	reap();
}

/* Any context. The pointer need not be to a cache. */
bool kd_cache_is_private(const union kmem_cache *cache)
{
	return find(cache);
}

/* Does the cache belong to this strict compartment? Some of its slabs may still lack the key. */
bool kd_cache_is_of(const union kmem_cache *cache, struct kd_domain domain)
{
	const struct served *row = find(cache);

	return row && kd_domain_owns(domain, kd_heap_key(READ_ONCE(row->heap)));
}

/*
 * A strict module allocates from its own cache. Record the tag, and move a cache that is not in a
 * sharing group yet to `key`, if that is more widely shared.
 */
void kd_cache_note(const union kmem_cache *cache, const struct kd_sgt_compartment *user, u32 key,
		   u8 tag)
{
	struct served *row = find(cache);
	u32 had = row ? READ_ONCE(row->heap) : 0;

	if (!kd_owns(user, had))
		return;
	if (had < key && had <= user->open_key)
		kd_set(row->heap, key);
	if (tag && !READ_ONCE(row->tag))
		kd_set(row->tag, tag);
}

/* A cache's tag; or 0 for a kmalloc cache, whose objects each have their own. */
u32 kd_cache_tag(const union kmem_cache *cache, bool *is_shared)
{
	const struct served *row = find(cache);

	*is_shared = row && !kd_is_private_key(READ_ONCE(row->heap));
	return row ? READ_ONCE(row->tag) : 0;
}
