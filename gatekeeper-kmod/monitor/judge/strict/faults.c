// SPDX-License-Identifier: GPL-2.0
/*
 * Judge what crosses a strict compartment's edge: its writes to the core's memory, others' use of
 * its private memory, and the pointers that it hands out. Interrupts off, possibly inside an NMI.
 */
#include "pks/domain.h"
#include "pks/vkeys/vkeys.h"
#include "state/loaded.h"
#include "events/ring.h"
#include "text/patches.h"
#include "unwind/walk.h"
#include "heap/heap.h"
#include "heap/strict/private.h"
#include "judge/access.h"
#include "judge/judge.h"
#include "judge/strict/edge.h"

/* After this many faults on what one function allocates, a notice suggests sharing it. */
#define BOUNCES 1000

union module_per_cpu {
	MEMBER(module, percpu, ulong);
	MEMBER(module, percpu_size, u32);
};

static u32 bounces[KD_ROUTINES] __core_writes;

static bool is_cache(const char *pattern, const char *name)
{
	for (; *pattern && *pattern == *name; name++)
		pattern++;
	return *pattern == *name || *pattern == '*';
}

static bool covers(const struct kd_policy *policy, const struct kd_permit *permit,
		   const struct kd_location *where)
{
	if (permit->memory != where->memory || where->offset - permit->offset >= permit->size)
		return false;
	if (where->memory != KD_MEMORY_OBJECT)
		return true;
	if (permit->cache != KD_ANY_CACHE)
		return is_cache(policy->caches[permit->cache].name, where->name);
	return where->size - permit->type_size < KD_MAX_TYPE_SLACK && !kd_is_kmalloc(where->name);
}

/* How many bytes from the location on the policy lets this function write; may be 0. */
static ulong granted(const struct kd_sgt_routine *routine, const struct kd_location *where)
{
	const struct kd_rules *rules = load_acquire(kd_rules);

	if (rules && routine)
		kd_for_each(permit, rules->policy->permits, rules->policy->permits_end)
			if ((u32)(routine - kd_sgt.routines) - permit->routines.first <
				    permit->routines.count &&
			    covers(rules->policy, permit, where)) {
				ulong room = (ulong)permit->offset + permit->size - where->offset;

				return room < where->room ? room : where->room;
			}
	return 0;
}

/* Like granted(), for what needs no grant: fields that inline code writes, and own unkeyed data. */
static ulong implicitly_granted(u32 rights, ulong address, const struct kd_location *where)
{
	ulong count, in_task = address - (ulong)current_task();

	asm("mov $" KD_PREEMPT_COUNT ", %0" : "=r"(count));
	if ((where->memory == KD_MEMORY_PER_CPU_VARIABLE && where->offset == count) ||
	    in_task == OFFSET__task_struct__pagefault_disabled ||
	    in_task == OFFSET__task_struct____state)
		return sizeof(u32);
	/* The need-resched flag, in the top byte of the preemption count. */
	if (where->memory == KD_MEMORY_PER_CPU_VARIABLE && where->offset - count < sizeof(u32))
		return 1;
	if (where->cache && kd_cache_is_of(where->cache, kd_domain_with(rights)))
		return where->room;
	kd_for_each(row, kd_sgt.modules, kd_sgt.modules_end) {
		const union module_per_cpu *module = (void *)READ_ONCE(kd_loaded(row)->module);

		if (where->memory == KD_MEMORY_PER_CPU && kd_rights_of(row) == rights && module &&
		    kd_is_per_cpu(address, module->percpu, module->percpu_size))
			return 1;
	}
	return 0;
}

static const struct kd_sgt_routine *writer(struct pt_regs *regs, u32 rights)
{
	const struct kd_sgt_routine *routine = kd_routine_at(kd_origin(regs->ip), rights);
	ulong caller = routine ? 0 : kd_isolated_caller(regs);

	return caller ? kd_routine_at(caller - 1, rights) : routine;
}

/* The bytes left in the page, if the compartment was allocated it without a key; otherwise 0. */
static ulong unkeyed_room(u32 rights, ulong address)
{
	u32 key = kd_unkeyed_key(address);

	return key && !(rights & KD_WRITE_DISABLE(key)) ? PAGE_SIZE - address % PAGE_SIZE : 0;
}

static ulong room_at(const struct kd_sgt_routine *routine, u64 cur_domain,
		     const struct pt_regs *regs, ulong address, struct kd_location *where)
{
	ulong room;

	kd_locate(where, address, kd_stack_of(cur_domain)->activation);
	room = unkeyed_room(cur_domain, address) ?: granted(routine, where);
	room = room ?: implicitly_granted(cur_domain, address, where);
	if (!room && kd_locate_in_packet(where, address, regs, kd_stack_of(cur_domain)->top))
		room = granted(routine, where);
	return room;
}

/* May the function write all `size` bytes of the core's memory at this address? */
bool kd_strict_grants(const struct kd_sgt_routine *routine, u64 cur_domain,
		      const struct pt_regs *regs, ulong address, ulong size)
{
	struct kd_location where;

	for (ulong at = address, room; at < address + size; at += room) {
		u32 key = kd_key_at(at);

		/* The refill thread may have given this page its key already. */
		if ((room = unkeyed_room(cur_domain, at)))
			continue;
		if ((key != KD_KEY_HEAP && (key != KD_KEY_CORE || kd_is_table(at))) ||
		    !(room = room_at(routine, cur_domain, regs, at, &where)))
			return false;
	}
	return true;
}

static void name_location(char *text, const struct kd_location *where, ulong address)
{
	static const char names[][16] = {
		[KD_MEMORY_STACK] = "stack",	 [KD_MEMORY_PAGE_CACHE] = "page-cache",
		[KD_MEMORY_PER_CPU] = "per-cpu", [KD_MEMORY_PAGES] = "pages",
		[KD_MEMORY_VMALLOC] = "vmalloc", [KD_MEMORY_PACKET] = "packet",
		[KD_MEMORY_NONE] = "",
	};

	if (where->memory == KD_MEMORY_OBJECT)
		snprintf(text, KD_TEXT_SIZE, "heap:%s+0x%lx", where->name, where->offset);
	else if (where->memory == KD_MEMORY_PER_CPU_VARIABLE)
		snprintf(text, KD_TEXT_SIZE, "per-cpu:0x%lx", where->offset);
	else if (where->memory == KD_MEMORY_VARIABLE || where->memory == KD_MEMORY_MODULES)
		snprintf(text, KD_TEXT_SIZE, "static:%pS", (void *)address);
	else
		snprintf(text, KD_TEXT_SIZE, "%s", names[where->memory]);
}

/* Audit mode: count and report the access. `is_done` says whether it has been emulated. */
static void audit(struct kd_violation *violation, enum kd_seen kind,
		  const struct kd_sgt_routine *routine, const struct kd_location *where,
		  bool *is_done)
{
	struct pt_regs at_fault = *violation->regs;
	ulong size = kd_access_repeat(violation, where->room);

	*is_done = size;
	violation->regs = &at_fault;
	violation->action = KD_LOGGED;
	if (kd_strict_record(kind, routine - kd_sgt.routines, kind == KD_SEEN_WRITE ? where : NULL,
		     size ?: violation->size ?: 1))
		kd_report(violation);
}

/* Count a faulting store, so that `kofferdam learn` can have a busy function's stores rewritten. */
static void count_step(const struct kd_violation *violation, const struct kd_sgt_routine *routine)
{
	if (kd_is_auditing(kd_rules) &&
	    kd_routine_at(kd_origin(violation->source), violation->rights))
		kd_strict_record(KD_SEEN_STORE, routine - kd_sgt.routines, NULL, 0);
}

static bool lets_write(struct kd_violation *violation, u64 cur_domain, bool *is_done)
{
	const struct kd_sgt_routine *routine = writer(violation->regs, cur_domain);
	ulong address = violation->address, size = violation->size;
	struct kd_location where;
	ulong room = room_at(routine, cur_domain, violation->regs, address, &where);

	if (!unkeyed_room(cur_domain, address))
		count_step(violation, routine);
	if (room && (room >= size || kd_strict_grants(routine, cur_domain, violation->regs,
						      address + room, size - room))) {
		*is_done = kd_access_repeat(violation, room);
		return true;
	}
	if (kd_judge_access(violation, KD_TARGET_DATA, cur_domain) == KD_ALLOW)
		return true;
	name_location(violation->place, &where, address);
	if (!routine || where.memory == KD_MEMORY_NONE || !kd_is_auditing(kd_rules))
		return false;
	audit(violation, KD_SEEN_WRITE, routine, &where, is_done);
	return true;
}

static void count_bounce(const struct kd_sgt_routine *routine, const char *name, u32 key)
{
	if (atomic_add(bounces[routine - kd_sgt.routines], 1) == BOUNCES)
		kd_notice("%s: a page has bounced %d times; settle it with shared = [\"%s\"]",
			  kd_key_name(key), BOUNCES, name);
}

/* The module with private static data on this page. `is_private`: the address is in that data. */
static const struct kd_sgt_module *static_owner(ulong address, bool *is_private)
{
	kd_for_each(row, kd_sgt.modules, kd_sgt.modules_end) {
		const struct kd_descriptor *descriptor = load_acquire(kd_loaded(row)->descriptor);
		bool is_near = false;

		if (!descriptor)
			continue;
		kd_for_each_span(span, descriptor, KD_SPANS_PRIVATE) {
			*is_private |= kd_in_span(span, address);
			is_near |= address - (span->start & PAGE_MASK) <
				   PAGE_ALIGN(span->start + span->size) - (span->start & PAGE_MASK);
		}
		if (is_near)
			return row;
	}
	return NULL;
}

/* The function that owns this private memory. `is_permitted`: the access is always allowed. */
static const struct kd_sgt_routine *owner_of(const struct kd_violation *violation,
					     struct kd_location *where, bool *is_permitted)
{
	const struct kd_sgt_routine *routine;
	const struct kd_sgt_module *row;
	bool is_private = false;

	if (in_module_area(violation->address)) {
		row = static_owner(violation->address, &is_private);
		*is_permitted = !is_private;
		where->room = 1;
		where->name = row ? row->name : NULL;
		return row ? kd_rest_of(row) : NULL;
	}
	routine = kd_routine_tagged(violation->key,
				    kd_tag_at(violation->address, &where->room, is_permitted));
	/* The access is allowed anyway, but a policy that shares the memory saves the faults. */
	if (*is_permitted && routine && kd_is_auditing(kd_rules) && !kd_routine_shares(routine))
		kd_strict_record(KD_SEEN_SHARED, routine - kd_sgt.routines, NULL, 0);
	where->name = routine ? kd_sgt.pool + routine->name : NULL;
	return routine;
}

static void name_owner(struct kd_violation *violation, const struct kd_sgt_routine *routine)
{
	const char *kind = kd_is_private_key(violation->key) ? "private" : "shared";

	if (in_module_area(violation->address))
		snprintf(violation->place, KD_TEXT_SIZE, "%s:%pS", kind,
			 (void *)violation->address);
	else
		snprintf(violation->place, KD_TEXT_SIZE, "%s:allocated by %s", kind,
			 kd_sgt.pool + routine->name);
}

static const struct kd_sgt_routine *allocator_of(ulong address, u32 key)
{
	bool is_shared;
	ulong room;

	if (!in_module_area(address))
		return kd_routine_tagged(key, kd_tag_at(address, &room, &is_shared));
	kd_for_each(row, kd_sgt.modules, kd_sgt.modules_end)
		if (kd_has_strict_level(row) && kd_owns(kd_compartment_of(row), key) &&
		    READ_ONCE(kd_loaded(row)->module) == __module_address(address))
			return kd_rest_of(row);
	return NULL;
}

/*
 * May one compartment's own code access the memory of another, which may be strict? An object can
 * lack its sharing group's key if its cache has other users too.
 */
bool kd_strict_admits(struct kd_violation *violation)
{
	const struct kd_sgt_routine *routine = allocator_of(violation->address, violation->key);
	const char *name = kd_domain_name(violation->domain);

	if (kd_is_named_writer(violation->domain, violation->key))
		return true;
	if (!routine)
		return false;
	if (!(kd_pkrs_of(violation->rights) & KD_WRITE_DISABLE(routine->key)))
		return true;
	name_owner(violation, routine);
	if (kd_is_auditing(kd_rules))
		kd_strict_record(KD_SEEN_SHARER, routine - kd_sgt.routines,
				 &(struct kd_location){ .memory = KD_MEMORY_NONE, .name = name },
				 0);
	return false;
}

static bool lets_in(struct kd_violation *violation, bool *is_done)
{
	struct kd_location where = {};
	const struct kd_sgt_routine *routine;
	bool is_permitted, is_shared;

	if (kd_is_compartment(violation->rights) &&
	    kd_last_exit(violation->regs, violation->domain) == KD_UNPRIVILEGED)
		return kd_strict_admits(violation);
	routine = owner_of(violation, &where, &is_permitted);
	is_shared = routine && kd_routine_shares(routine);
	if ((is_permitted || is_shared) && kd_hand_over_page(violation->address, violation->key))
		return *is_done = true;
	if (is_permitted || is_shared || kd_is_housekeeping(violation->regs)) {
		if (routine && !is_shared)
			count_bounce(routine, where.name, violation->key);
		*is_done = kd_access_repeat(violation, where.room);
		return true;
	}
	if (routine)
		name_owner(violation, routine);
	if (!routine || !kd_is_auditing(kd_rules))
		return false;
	audit(violation, KD_SEEN_SHARED, routine, &where, is_done);
	return true;
}

/*
 * May this access go ahead? If so, `is_done` says whether it has been emulated already. Either the
 * key is private, or the current domain is strict and the key is the general heap's or the core's.
 */
bool kd_strict_lets(struct kd_violation *violation, u64 cur_domain, bool *is_done)
{
	if (!kd_is_private_key(violation->key))
		return lets_write(violation, cur_domain, is_done);
	return !kd_strict_is_on() || lets_in(violation, is_done);
}

static bool may_hand_on(const struct kd_sgt_module *row, ulong address, u32 key)
{
	const struct kd_sgt_compartment *own = kd_compartment_of(row);

	/* The callee cannot write code, creds or the monitor's data. Other keyed pages it can. */
	if (key == KD_KEY_HEAP || !(own->rights & KD_WRITE_DISABLE(kd_mapped_key(key))) ||
	    key == KD_KEY_CODE || key == KD_KEY_MONITOR ||
	    kd_is_granted(KD_CORE_DOMAIN, address, key) ||
	    kd_is_named_writer(kd_domain_of(row), key) || kd_is_cred_page(address))
		return true;
	kd_for_each(other, kd_sgt.modules, kd_sgt.modules_end) {
		const struct kd_descriptor *descriptor = load_acquire(kd_loaded(other)->descriptor);

		if (descriptor && kd_compartment_of(other) == own)
			kd_for_each_span(span, descriptor, KD_SPANS_IMPORTED)
				if (kd_in_span(span, address))
					return true;
	}
	return false;
}

/* Check a call's pointer arguments: the callee has the core's rights, so none may be protected. */
bool kd_strict_vets(const struct kd_rules *rules, const struct kd_sgt_exit *exit,
		    const ulong *arguments, const struct kd_activation *activation)
{
	const struct kd_sgt_module *row = &kd_sgt.modules[exit->module];
	u32 number = exit - kd_sgt.exits, private = 0;
	struct kd_domain domain = kd_domain_of(row);

	for (u32 i = 0; exit->pointers >> i; i++) {
		ulong address = arguments[i];
		bool is_frame_linkage;
		u32 key;

		if (!(exit->pointers >> i & 1) || address < page_offset_base)
			continue;
		key = kd_owner_at(address);
		private |= (key == kd_compartment_of(row)->key) << i;
		is_frame_linkage =
			address - (ulong)activation + KD_THREAD_SIZE < 2 * KD_THREAD_SIZE &&
			kd_is_activation(activation) && kd_is_frame_linkage(address, activation);
		if ((!is_frame_linkage && may_hand_on(row, address, key)) ||
		    kd_policy_spares(rules->policy, number))
			continue;
		if (!rules->audit || kd_strict_record(KD_SEEN_POINTER, number, NULL, 0))
			kd_report(&(struct kd_violation){
				.domain = domain,
				.key = key,
				.address = address,
				.target = is_frame_linkage ? "stack" : NULL,
				.subject = number,
				.callee = kd_sgt.pool + exit->name,
				.access = KD_POINTER,
				.action = rules->audit ? KD_LOGGED : kd_response(rules, domain),
			});
		if (!rules->audit)
			return false;
	}
	/* Hand private objects over only now: a call that is refused must leave them private. */
	for (u32 i = 0; private >> i; i++)
		if (private >> i & 1)
			kd_hand_over(arguments[i]);
	return true;
}
