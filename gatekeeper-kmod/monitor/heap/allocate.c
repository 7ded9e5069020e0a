// SPDX-License-Identifier: GPL-2.0
/*
 * A compartment's calls of allocators come here, behind a borrow gate and in the caller's context.
 * Whatever cannot be served from a pool, the kernel's own function serves as on stock.
 */
#include "kernel/arguments.h"
#include "kernel/nodes.h"
#include "pks/domain.h"
#include "pks/pages.h"
#include "pks/vkeys/vkeys.h"
#include "state/loaded.h"
#include "text/patches.h"
#include "heap/heap.h"
#include "heap/pools.h"
#include "heap/strict/private.h"

#define VM_IOREMAP 1

union vm_struct {
	MEMBER(vm_struct, addr, ulong);
	MEMBER(vm_struct, size, ulong);
	MEMBER(vm_struct, flags, ulong);
};

#if HAS__names_cachep
extern union kmem_cache *names_cachep;
#else
/* In such a kernel no module imports the cache, so none takes scratch buffers from it. */
static union kmem_cache *names_cachep;
#endif

const union vm_struct *find_vm_area(ulong address);

/* rules/wrapper.S builds this frame below the gate's copy of the stack arguments. */
struct frame {
	ulong arguments[KD_REGISTER_ARGUMENTS];
	ulong return_address;
	ulong stack[KD_MAX_SLOTS];
};

struct request {
	const struct kd_sgt_exit *exit;
	ulong *arguments;
	/* `key` is 0 if the compartment uses the general heap. */
	u32 key, heap;
	/* Strict level: the key for what cannot be private, and the allocating function's tag. */
	u32 open_key, tag;
	bool is_strict;
	u32 gfp;
	/* The NUMA node that is asked for, or NO_NODE; and a mask of those allowed, or NULL. */
	int node;
	void *nodes;
	ulong size;
	void *subject;
};

/* No page of a strict compartment is ever opened, so it needs no closed heap. */
bool kd_wants_closed_heap(const struct kd_sgt_exit *exit)
{
	return exit->never_escapes && !kd_has_strict_level(&kd_sgt.modules[exit->module]);
}

static union page *pool_block(const struct request *request, u32 order, u32 gfp)
{
	int node = gfp & GFP_PLACED || request->nodes ? NO_NODE : kd_node_for(request->node, gfp);

	return node == NO_NODE ? NULL : kd_pool_get(request->heap, node, order, gfp);
}

/* For a given node the slab allocator first asks with flags that let no pool grow. */
static void prime_asked_node(const struct request *request)
{
	int node = request->node == NO_NODE ? NO_NODE : kd_node_for(request->node, request->gfp);

	if (node != NO_NODE)
		kd_pool_prime(request->heap, node, request->gfp);
}

static void *private_kmalloc(const struct request *request, ulong size, u32 gfp)
{
	union kmem_cache *cache = size ? kd_cache_for(request->heap, size, gfp) : NULL;
	struct kd_offer *offer;
	void *memory;

	if (size <= KD_LARGEST_OBJECT) {
		prime_asked_node(request);
		return cache ? kmem_cache_alloc_node(cache, gfp, request->node) : NULL;
	}
	offer = kd_offer(pool_block(request, get_order(size), gfp), get_order(size));
	memory = offer ? kmalloc_large_node(size, gfp, request->node) : NULL;
	kd_offer_end(offer);
	return memory;
}

/* Flags for trying a pool. The kernel's function is the fallback, so only it warns or retries. */
static u32 as_first_try(u32 gfp)
{
	return (gfp | GFP__NOWARN | GFP__NORETRY) & ~(GFP__NOFAIL | GFP__RETRY_MAYFAIL);
}

static union page *private_pages(const struct request *request, u32 order)
{
	union page *page = pool_block(request, order, request->gfp);

	return page ? kd_frames_prepare(page, order, as_first_try(request->gfp)) : NULL;
}

/* Only a rewritten module's gates outlast a revert, and a buffer must come back through one. */
static void *private_scratch(const struct request *request)
{
	if (request->subject != names_cachep ||
	    READ_ONCE(kd_all_loaded[request->exit->module].presence) != KD_REWRITTEN)
		return NULL;
	return private_kmalloc(request, names_cachep->object_size, as_first_try(request->gfp));
}

/* The kernel would warn of a buffer that is not from the cache that it is given back to. */
static bool free_scratch(const struct request *request)
{
	ulong buffer = request->arguments[request->exit->subject + 1];

	if (request->subject != names_cachep || !in_direct_map(buffer) ||
	    head_page(page_at(buffer))->slab_cache == names_cachep)
		return false;
	kfree((void *)buffer);
	return true;
}

/* Runs before the kernel's function. Returns the result if that function is not needed, or 0. */
static ulong before(const struct request *request)
{
	const struct kd_sgt_module *row = &kd_sgt.modules[request->exit->module];
	union page *page, **pages = request->subject;

	switch (request->exit->way) {
	case KD_WAY_KMALLOC:
	case KD_WAY_KVMALLOC:
		return (ulong)private_kmalloc(request, request->size, as_first_try(request->gfp));
	case KD_WAY_PAGES:
		return (ulong)private_pages(request, request->size);
	case KD_WAY_PAGES_ADDRESS:
		page = private_pages(request, request->size);
		return page ? page_address(page) : 0;
	case KD_WAY_PAGES_BULK:
		/* The kernel's function fills what is left of the array, and counts. */
		for (u32 i = 0; pages && i < request->size; i++)
			if (!pages[i] && !(pages[i] = private_pages(request, 0)))
				break;
		return 0;
	case KD_WAY_OBJECT:
	case KD_WAY_OBJECTS:
	case KD_WAY_SCRATCH:
		prime_asked_node(request);
		if (request->is_strict)
			kd_cache_note(request->subject, kd_compartment_of(row), request->key,
				      request->tag);
		return request->exit->way == KD_WAY_SCRATCH ? (ulong)private_scratch(request) : 0;
	case KD_WAY_NEW_CACHE:
		return (ulong)kd_cache_unmerged(request->exit, request->arguments);
	}
	return 0;
}

static void count(const struct request *request, ulong address, ulong bytes)
{
	const struct kd_sgt_module *row = &kd_sgt.modules[request->exit->module];
	bool is_keyed = request->key && kd_owns(kd_compartment_of(row), kd_owner_at(address));

	kd_heap_count(request->exit, bytes,
		      is_keyed && (request->heap == request->key || kd_is_closed_heap(address)));
	if (is_keyed && request->is_strict && in_direct_map(address))
		kd_tag_set(address, bytes, request->tag);
}

static bool retag(const struct request *request, ulong address, ulong size)
{
	if (!kd_may_retag(request->gfp))
		return false;
	if (kd_retag(address, size, request->open_key))
		return true;
	kd_retag(address, size, KD_KEY_HEAP);
	return false;
}

/* Whole pages that did not come from a pool are keyed in place, and so have no guard page. */
static void key_in_place(const struct request *request, ulong address, ulong size)
{
	if (request->key && !(request->gfp & GFP__MOVABLE) && kd_owner_at(address) == KD_KEY_HEAP &&
	    !kd_unkeyed_key(address) && !retag(request, address, size) && request->is_strict)
		kd_unkeyed_add(address, size, request->open_key);
	count(request, address, size);
}

/* Nothing has used the new mapping yet, so no TLB holds another key for it. */
static void key_device(const struct request *request, ulong start, ulong size)
{
	if (kd_may_retag(request->gfp) && kd_retag_range(start, size, request->open_key))
		return;
	for (ulong at = start; at < start + size; at += PAGE_SIZE)
		if (kd_key_at(at) == KD_KEY_HEAP)
			kd_rekey(at, request->open_key);
}

/* A new mapping has the keys of the direct map, which a strict module's pages may still lack. */
static void key_alias(const struct request *request, ulong start)
{
	ulong size = request->size * PAGE_SIZE;

	if (kd_may_retag(request->gfp))
		kd_retag_alias(start, size);
	kd_unkeyed_alias(start, size);
}

static void key_area(const struct request *request, ulong address)
{
	const union vm_struct *area = find_vm_area(address);

	if (!area)
		return;
	/* An area ends in an unmapped guard page. */
	if (request->exit->way != KD_WAY_IOMAP)
		key_in_place(request, area->addr, area->size - PAGE_SIZE);
	/* Virtual keys are recorded by page frame, and device memory has none. */
	else if (request->key && !kd_is_vkey(request->key) && area->flags & VM_IOREMAP)
		key_device(request, area->addr, area->size - PAGE_SIZE);
}

static ulong move(const struct request *request, void *buffer, ulong size)
{
	void *moved = private_kmalloc(request, size, as_first_try(request->gfp));

	/* Try harder for a strict module, which could not write the buffer in the general heap. */
	if (!moved && request->is_strict && size <= KD_LARGEST_OBJECT)
		moved = private_kmalloc(request, size,
					(as_first_try(request->gfp) & ~GFP__NOMEMALLOC) |
						KD_GFP_LAST_RESORT);
	if (!moved)
		return (ulong)buffer;
	memcpy(moved, buffer, size);
	/* The buffer may hold a secret, and its owner will wipe only the copy. */
	memset(buffer, 0, size);
	kfree(buffer);
	return (ulong)moved;
}

/* Is a buffer of the kmalloc family in none of the compartments' heaps? */
static bool is_general(ulong buffer)
{
	return kd_owner_at(buffer) == KD_KEY_HEAP && !kd_unkeyed_key(buffer);
}

static bool must_move(const struct request *request, ulong buffer, ulong size)
{
	/* krealloc() may have left an object where it was, in either heap. */
	if (request->exit->way == KD_WAY_COPY)
		return is_general(buffer) ||
		       kd_is_closed_heap(buffer) != (request->heap != request->key);
	return request->is_strict && size <= KD_LARGEST_OBJECT && is_general(buffer);
}

/* `result` is from the kmalloc, kvmalloc or vmalloc family. It may be a constant or an error. */
static ulong take_buffer(const struct request *request, ulong result)
{
	ulong size = request->size;

	if (in_vmalloc_space(result))
		key_area(request, result);
	if (!in_direct_map(result))
		return result;
	if (request->exit->way == KD_WAY_COPY)
		size = ksize((void *)result);
	if (request->key && must_move(request, result, size))
		result = move(request, (void *)result, size);
	if (size > KD_LARGEST_OBJECT)
		key_in_place(request, result, PAGE_SIZE << get_order(size));
	else
		count(request, result, size);
	return result;
}

static ulong after(const struct request *request, ulong result)
{
	const union kmem_cache *cache = request->subject;
	union page **pages = request->subject;

	switch (request->exit->way) {
	case KD_WAY_KMALLOC:
	case KD_WAY_KVMALLOC:
	case KD_WAY_COPY:
	case KD_WAY_VMALLOC:
		return take_buffer(request, result);
	case KD_WAY_PAGES:
		key_in_place(request, page_address((void *)result), PAGE_SIZE << request->size);
		break;
	case KD_WAY_PAGES_ADDRESS:
		key_in_place(request, result, PAGE_SIZE << request->size);
		break;
	case KD_WAY_PAGES_EXACT:
		key_in_place(request, result, PAGE_ALIGN(request->size));
		break;
	case KD_WAY_PAGES_BULK:
		for (u32 i = 0; i < (u32)result; i++)
			count(request, pages ? page_address(pages[i]) : 0, PAGE_SIZE);
		break;
	case KD_WAY_NEW_CACHE:
		if (request->key)
			kd_cache_adopt((void *)result, &kd_sgt.modules[request->exit->module]);
		break;
	case KD_WAY_OBJECT:
	case KD_WAY_SCRATCH:
		count(request, result, cache->object_size);
		break;
	case KD_WAY_OBJECTS:
		/*
		 * The array argument follows the count. The call gives all objects or none, and
		 * says which in an int or a bool.
		 */
		for (u32 i = 0; i < request->size &&
				(RESULT__kmem_cache_alloc_bulk == 1 ? (u8)result : (u32)result);
		     i++)
			count(request, ((ulong *)request->arguments[request->exit->size + 1])[i],
			      cache->object_size);
		break;
	case KD_WAY_VMAP:
		key_alias(request, result);
		break;
	case KD_WAY_IOMAP:
		if (in_vmalloc_space(result))
			key_area(request, result);
		break;
	case KD_WAY_PER_CPU:
		kd_heap_count(request->exit, request->size * nr_cpu_ids, false);
		break;
	case KD_WAY_EMBEDDED:
		kd_heap_count(request->exit, request->size, false);
		break;
	}
	return result;
}

typedef ulong (*allocator)(ulong, ulong, ulong, ulong, ulong, ulong, ...);

/* Call the kernel's function. If it has stack arguments, pass as many as any gate copies. */
static ulong call(allocator function, const struct kd_sgt_exit *exit, const struct frame *frame)
{
	const ulong *a = frame->arguments;
	ulong s[KD_MAX_SLOTS];

	_Static_assert(KD_MAX_SLOTS == 16, "pass them all");
	if (!exit->has_slots)
		return function(a[0], a[1], a[2], a[3], a[4], a[5]);
	kd_copy_slots(s, frame->stack, KD_MAX_SLOTS);
	return function(a[0], a[1], a[2], a[3], a[4], a[5], s[0], s[1], s[2], s[3], s[4], s[5],
			s[6], s[7], s[8], s[9], s[10], s[11], s[12], s[13], s[14], s[15]);
}

static ulong argument(const struct frame *frame, u32 position, ulong otherwise)
{
	return position == KD_NO_ARGUMENT ? otherwise : frame->arguments[position];
}

/*
 * Is this a high-order block that is not compound? Nothing ties its pages together, so it could not
 * be handed over to the core.
 */
static bool is_non_compound_block(const struct kd_sgt_exit *exit, const struct frame *frame)
{
	return (exit->way == KD_WAY_PAGES || exit->way == KD_WAY_PAGES_ADDRESS) &&
	       (u32)argument(frame, exit->size, 0) &&
	       !(argument(frame, exit->flags, 0) & GFP__COMP);
}

/*
 * Replaces the kernel's bulk allocator, which would not say which pages of the array are new. Like
 * the original, this reclaims only for the first page, and returns how many the array has.
 */
static ulong fill_for_strict(const struct request *request)
{
	union page **pages = request->subject;
	u32 gfp = request->gfp, filled = 0;

	for (; filled < request->size; filled++) {
		long *users;
		union page *page;

		if (pages[filled])
			continue;
		page = (users = kd_heap_enter()) ? private_pages(request, 0) : NULL;
		kd_heap_leave(users);
		if (!page && !(page = __alloc_pages(gfp, 0, request->node, request->nodes, 0)))
			break;
		if ((users = kd_heap_enter()))
			key_in_place(request, page_address(page), PAGE_SIZE);
		kd_heap_leave(users);
		pages[filled] = page;
		gfp = as_first_try(gfp) & ~GFP__DIRECT_RECLAIM;
	}
	return filled;
}

static ulong serve(const struct request *request, allocator function, const struct frame *frame)
{
	ulong result = 0;
	long *users;

	if (request->is_strict && request->exit->way == KD_WAY_PAGES_BULK && request->subject &&
	    request->node != NO_NODE)
		return fill_for_strict(request);
	if ((users = request->key ? kd_heap_enter() : NULL))
		result = before(request);
	/* Leave first: a revert waits for us, and the kernel's function can block on user space. */
	kd_heap_leave(users);
	result = result ?: call(function, request->exit, frame);
	if (result && (users = kd_heap_enter())) {
		result = after(request, result);
		kd_heap_leave(users);
	}
	return result;
}

/* The function of a strict module that is allocating, or NULL. */
static const struct kd_sgt_routine *caller_of(const struct kd_sgt_module *row,
					      const struct frame *frame, const ulong *gate)
{
	ulong caller;

	if (!kd_has_strict_level(row) || !kd_gate_at(row, frame->return_address) ||
	    copy_from_kernel_nofault(&caller, gate + 1, sizeof(caller)) ||
	    kd_module_at(caller) != row)
		return NULL;
	return kd_routine_at(kd_origin(caller) - 1, kd_rights_of(row));
}

/* `gate` is the frame of a strict gate. */
ulong kd_allocate(struct frame *frame, u32 number, allocator function, const ulong *gate)
{
	const struct kd_sgt_exit *exit = &kd_sgt.exits[number];
	const struct kd_sgt_module *row = &kd_sgt.modules[exit->module];
	const struct kd_sgt_routine *caller = caller_of(row, frame, gate);
	u32 open_key = kd_compartment_of(row)->open_key, previous;
	bool is_private = caller && caller->tag && !kd_routine_shares(caller) &&
			  !is_non_compound_block(exit, frame);
	u32 key = is_private || (caller && caller->key > open_key) ? caller->key : open_key;
	ulong size = argument(frame, exit->size, 0), result;
	const struct request request = {
		.exit = exit,
		.arguments = frame->arguments,
		.key = READ_ONCE(kd_private_keys[key]) ? key : 0,
		.heap = kd_wants_closed_heap(exit) ? kd_closed_heap(key) : key,
		.open_key = is_private ? open_key : key,
		.tag = caller ? caller->tag : 0,
		.is_strict = kd_has_strict_level(row),
		.node = argument(frame, exit->node, NO_NODE),
		.nodes = (void *)argument(frame, exit->nodes, 0),
		.gfp = argument(frame, exit->flags, GFP_KERNEL),
		.size = exit->size_is_narrow ? (u32)size : size,
		.subject = (void *)argument(frame, exit->subject, 0),
	};

	if (exit->way == KD_WAY_END_CACHE)
		kd_cache_forget(request.subject);
	if (exit->way == KD_WAY_END_SCRATCH && free_scratch(&request))
		return 0;
	/* The allocator must clear and fill private memory, so open this caller's key alone. */
	previous = request.is_strict
			   ? kd_open(KD_RIGHTS_CORE & ~(3u << 2 * kd_compartment_of(row)->key))
			   : 0;
	result = serve(&request, function, frame);
	kofferdam_close(previous);
	return result;
}
