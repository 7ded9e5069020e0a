// SPDX-License-Identifier: GPL-2.0
/* Classify the core's memory at an address. Runs inside the fault handler, and takes no lock. */
#include "pks/cpu.h"
#include "state/loaded.h"
#include "judge/strict/edge.h"

#define MAPPING_FLAGS 3
#define SKB_CACHES "skbuff_"
/* Below this, _mapcount holds a page type: a page table, a free page and so on. */
#define LEAST_MAPCOUNT (-128)

union unwind_state {
	BYTES(SIZE__unwind_state);
	MEMBER(unwind_state, stack_info, char[SIZE__stack_info]);
	MEMBER(unwind_state, sp, ulong);
	MEMBER(unwind_state, ip, ulong);
};

extern const union kmem_cache *kmem_cache;
extern char init_task[], init_net[], __per_cpu_end[];
extern ulong *pcpu_unit_offsets;
extern int pcpu_unit_size;

void __unwind_start(union unwind_state *state, union task_struct *task, struct pt_regs *regs,
		    ulong *first_frame);
bool unwind_next_frame(union unwind_state *state);

static ulong peek(const void *address)
{
	ulong word = 0;

	copy_from_kernel_nofault(&word, address, sizeof(word));
	return word;
}

/* The slab_cache field of an address's page, which may be no slab. Safe for any address. */
static ulong slab_word(ulong address)
{
	const union page *page = page_at(address);

	if (!in_direct_map(address))
		return 0;
	return peek(&head_from(page, peek(&page->compound_head))->slab_cache);
}

/* Kernels mark slabs in different ways; but in all, a cache is an object of the cache of caches. */
static const union kmem_cache *cache_of(ulong address)
{
	ulong cache = slab_word(address);

	return slab_word(cache) == (ulong)kmem_cache ? (void *)cache : NULL;
}

static void set_object(struct kd_location *where, const char *name, ulong size, ulong offset)
{
	where->memory = offset < size ? KD_MEMORY_OBJECT : KD_MEMORY_NONE;
	where->name = name;
	where->size = size;
	where->offset = offset;
	if (size - offset < where->room)
		where->room = size - offset;
}

/* Does the address lie in [start, start + size) of any CPU's per-CPU area? */
bool kd_is_per_cpu(ulong address, ulong start, ulong size)
{
	kd_for_each_possible_cpu(cpu)
		if (address - __per_cpu_offset[cpu] - start < size)
			return true;
	return false;
}

/* The per-CPU allocator points to its chunk from a word of struct page; kernels differ in which. */
static bool is_in_chunk(const union page *page, ulong address)
{
	kd_for_each(word, &page->flags + 1, (const ulong *)&page->_mapcount) {
		ulong base = in_direct_map(*word)
				     ? peek((void *)*word + OFFSET__pcpu_chunk__base_addr)
				     : 0;

		kd_for_each_possible_cpu(cpu)
			if (base && address - base - pcpu_unit_offsets[cpu] < (ulong)pcpu_unit_size)
				return true;
	}
	return false;
}

/*
 * Is the address in the frame of one of the entry's callers, and not its return address? Frames of
 * gates and of interrupts do not count, nor does what lies beyond an interrupt.
 */
static bool is_callers_local(ulong address, const struct kd_activation *activation,
			     const union stack_info *stack, ulong *room)
{
	struct pt_regs regs = kd_callers_regs(activation);
	ulong low = regs.sp, ip = regs.ip;
	union unwind_state state;

	for (__unwind_start(&state, current_task(), &regs, NULL);
	     ((union stack_info *)state.stack_info)->type && !in_entry_text(ip);
	     unwind_next_frame(&state)) {
		bool is_here = state.sp - stack->begin <= stack->end - stack->begin;

		if (is_here && address < state.sp) {
			const struct kd_sgt_module *module = kd_module_at(ip);

			*room = state.sp - sizeof(ip) - address;
			return address >= low && address + sizeof(u64) <= state.sp - sizeof(ip) &&
			       !kd_in_monitor(ip) && !(module && kd_gate_at(module, ip));
		}
		low = is_here ? state.sp : ~0UL;
		ip = state.ip;
	}
	return false;
}

static bool is_on_callers_stack(ulong address, const struct kd_activation *activation,
				union stack_info *stack)
{
	return !get_stack_info((ulong)activation, current_task(), stack, NULL) &&
	       address - stack->begin < stack->end - stack->begin;
}

/* Is the address on the stack that the entry was called on, but in no caller's variable? */
bool kd_is_frame_linkage(ulong address, const struct kd_activation *activation)
{
	union stack_info stack;
	ulong room;

	return is_on_callers_stack(address, activation, &stack) &&
	       !is_callers_local(address, activation, &stack, &room);
}

static void locate_in_image(struct kd_location *where, ulong address)
{
	/* init_task and init_net count as heap objects: code cannot tell them from the others. */
	if (within(address, init_task, init_task + SIZE__task_struct)) {
		set_object(where, "task_struct", SIZE__task_struct, address - (ulong)init_task);
	} else if (within(address, init_net, init_net + SIZE__net)) {
		set_object(where, "net_namespace", SIZE__net, address - (ulong)init_net);
	} else if (!in_module_area(address)) {
		where->memory = KD_MEMORY_VARIABLE;
		where->offset = address - (ulong)_stext;
	} else if (__module_address(address) != &__this_module) {
		where->memory = KD_MEMORY_MODULES;
	}
}

static void locate_in_page(struct kd_location *where, ulong address, const union page *page)
{
	const union page *head = head_page(page);
	ulong mapping = READ_ONCE(head->mapping);

	if ((where->cache = cache_of(address))) {
		set_object(where, where->cache->name, where->cache->object_size,
			   (address - page_address(head)) % where->cache->size);
		return;
	}
	kd_for_each_possible_cpu(cpu)
		if ((where->offset = address - __per_cpu_offset[cpu]) < (ulong)__per_cpu_end) {
			where->memory = KD_MEMORY_PER_CPU_VARIABLE;
			return;
		}
	where->offset = 0;
	if (kd_is_per_cpu(address, 0, pcpu_unit_size) || is_in_chunk(page, address))
		where->memory = KD_MEMORY_PER_CPU;
	else if (!in_direct_map(address))
		where->memory = KD_MEMORY_VMALLOC;
	else if (mapping && !(mapping & MAPPING_FLAGS) && head->_mapcount >= LEAST_MAPCOUNT)
		where->memory = KD_MEMORY_PAGE_CACHE;
	else if (head->_mapcount >= LEAST_MAPCOUNT)
		where->memory = KD_MEMORY_PAGES;
}

static const union page *page_behind(ulong address)
{
	ulong frame = (address - page_offset_base) / PAGE_SIZE;
	u32 level;

	if (in_vmalloc_space(address)) {
		const u64 *entry = lookup_address(address, &level);

		frame = entry ? (READ_ONCE(*entry) & PTE_FRAME) / PAGE_SIZE : max_pfn;
	}
	return frame < max_pfn && peek(&vmemmap_base[frame].flags) ? &vmemmap_base[frame] : NULL;
}

/* Classify an address that has just faulted with the general heap's key or the core's. */
void kd_locate(struct kd_location *where, ulong address, const struct kd_activation *activation)
{
	const union page *page;
	union stack_info stack;

	*where = (struct kd_location){ .memory = KD_MEMORY_NONE,
				       .room = -address % PAGE_SIZE ?: PAGE_SIZE };
	if (is_on_callers_stack(address, activation, &stack)) {
		ulong room;

		if (is_callers_local(address, activation, &stack, &room)) {
			where->memory = KD_MEMORY_STACK;
			where->room = room < where->room ? room : where->room;
		}
	} else if (address >= START_KERNEL_MAP) {
		if (address < MODULES_END)
			locate_in_image(where, address);
	} else if (within(address, vmemmap_base, vmemmap_base + max_pfn)) {
		set_object(where, "page", SIZE__page, (address - (ulong)vmemmap_base) % SIZE__page);
	} else if ((kd_key_at(address) == KD_KEY_HEAP || kd_is_cred_page(address)) &&
		   (page = page_behind(address))) {
		locate_in_page(where, address, page);
	}
}

/* Bytes of an sk_buff's linear data from `address` on; 0 if `pointer` is to no such sk_buff. */
static ulong packet_room(ulong pointer, ulong address)
{
	const union kmem_cache *cache;
	ulong offset;
	u32 size;

	if (!in_direct_map(pointer) || pointer % sizeof(ulong) || kd_key_at(pointer) != KD_KEY_HEAP)
		return 0;
	offset = address - peek((void *)pointer + OFFSET__sk_buff__head);
	size = peek((void *)pointer + OFFSET__sk_buff__end);
	cache = offset < size ? cache_of(pointer) : NULL;
	return cache && !strncmp(cache->name, SKB_CACHES, sizeof(SKB_CACHES) - 1) ? size - offset
										  : 0;
}

/*
 * Reclassify an object or a page as packet data, if a register or the compartment's stack, which
 * ends at `top`, points to an sk_buff that holds the address.
 */
bool kd_locate_in_packet(struct kd_location *where, ulong address, const struct pt_regs *regs,
			 ulong top)
{
	ulong room = 0;

	if (where->memory != KD_MEMORY_OBJECT && where->memory != KD_MEMORY_PAGES)
		return false;
	for (const ulong *word = &regs->r15; !room && word <= &regs->di; word++)
		room = packet_room(*word, address);
	for (ulong at = regs->sp & -8; !room && top - at - 1 < KD_THREAD_SIZE; at += sizeof(at))
		room = packet_room(peek((void *)at), address);
	if (room)
		*where = (struct kd_location){ .memory = KD_MEMORY_PACKET,
					       .room = room < where->room ? room : where->room };
	return room;
}
