// SPDX-License-Identifier: GPL-2.0
/*
 * Where modules have inlined get_cred() and put_cred() is not known offline. The first fault at
 * such a site reveals it, and the patch thread then rewrites it into the call that vmlinux's sites
 * get.
 */
#include "kernel/breakpoints.h"
#include "kernel/kprobes.h"
#include "kernel/modules.h"
#include "kernel/wakers.h"
#include "pks/pages.h"
#include "state/copies.h"
#include "rewrite/rewrite.h"
#include "rules/rules.h"
#include "creds/creds.h"

/* Set in an entry of count_sites, as in any kernel address, until a rewrite has been tried. */
#define FRESH (1UL << 63)

/* The other slots are kept for patches that security depends on. */
#define MOST_SLOTS (KD_SLOTS / 2)

#define REX 0x40
#define REX_W 8
#define REX_B 1
#define PUSH_RSI 0x56
#define POP_RSI 0x5e
#define OP_LEA 0x8d
#define OP_STORE_CONSTANT 0xc7
#define OP_INC_OR_DEC 0xff
#define OP_ARITHMETIC 0x83
#define OP_SHORT_JCC 0x70
#define OP_SHORT_JMP 0xeb
#define OP_ESCAPE 0x0f
#define OP_JCC 0x80
#define RSI 6
#define HAS_SIB 4
#define NO_BASE 5

extern const u8 kd_cred_get[], kd_cred_put[], kd_cred_clear_and_get[];

/* The sites that the present round has tried, and whether any of them got a trap. */
static ulong tried[1 << KD_COUNT_SITE_BITS];
static bool has_traps;

/* One instruction, with a register and a displacement for its memory operand. */
struct access {
	const u8 *end;
	u32 opcode, digit, base;
	long displacement, constant;
};

/* The code that replaces `size` bytes at a site: call `routine`, then jump to `back`. */
struct detour {
	const u8 *routine, *back;
	u32 base, size;
	/* The conditional jump that has to be moved too, unless `target` is NULL. */
	const u8 *target;
	u8 condition;
};

/* Queue a site for the patch thread. Runs in the fault handler, with the sealed key open. */
void kd_count_site_note(ulong address)
{
	ulong *noted = &kd_sealed->count_sites[hash_address(address, KD_COUNT_SITE_BITS)];

	if (!in_module_area(address) || (READ_ONCE(*noted) | FRESH) == address)
		return;
	WRITE_ONCE(*noted, address);
	kd_patch_thread_wake();
}

static long number_at(const u8 *bytes, u32 size)
{
	return size == 1 ? *(signed char *)bytes : size == sizeof(s32) ? *(s32 *)bytes : 0;
}

static bool read_access(const u8 *code, struct access *access)
{
	struct kd_layout at;
	u32 rex, modrm, base;

	if (!kd_decode_layout(code, &at) || !at.modrm || at.modrm != at.opcode + 1)
		return false;
	rex = at.opcode && (code[at.opcode - 1] & 0xf0) == REX ? code[at.opcode - 1] : 0;
	modrm = code[at.modrm];
	base = modrm & 7;
	*access = (struct access){
		code + at.size,
		code[at.opcode],
		modrm >> 3 & 7,
		base | (rex & REX_B) << 3,
		number_at(code + at.displacement, at.displacement_size),
		number_at(code + at.immediate, at.immediate_size),
	};
	/* Only %r12 takes an index byte here, and that has no index. */
	return modrm >> 6 != 3 && (modrm >> 6 || base != NO_BASE) &&
	       (base != HAS_SIB || ((rex & 3) == REX_B && code[at.modrm + 1] == 0x24)) &&
	       (access->opcode == OP_STORE_CONSTANT ? !(rex & REX_W) && at.opcode == !!rex
						    : !!(rex & REX_W) == (sizeof(kd_usage) == 8));
}

/* 1 or -1 if the instruction changes a cred's reference count by one; otherwise 0. */
static int step_of(const struct access *access)
{
	if (access->displacement != OFFSET__cred__usage)
		return 0;
	if (access->opcode == OP_INC_OR_DEC)
		return access->digit == 0 ? 1 : access->digit == 1 ? -1 : 0;
	if (access->opcode == OP_ARITHMETIC && access->constant == 1)
		return access->digit == 0 ? 1 : access->digit == 5 ? -1 : 0;
	return 0;
}

/* May a branch lead to `address`? Any bytes that look like a branch count as one. */
static bool may_be_target(const u8 *address, const struct kd_span *text)
{
	const u8 *start = (u8 *)text->start, *end = start + text->size - BRANCH_SIZE;

	kd_for_each(code, start + 1, end) {
		bool is_near =
			*code == OP_JMP || (code[-1] == OP_ESCAPE && *code >> 4 == OP_JCC >> 4);
		bool is_short = *code == OP_SHORT_JMP || *code >> 4 == OP_SHORT_JCC >> 4;

		if ((is_near && code + BRANCH_SIZE + number_at(code + 1, sizeof(s32)) == address) ||
		    (is_short && code + 2 + number_at(code + 1, 1) == address))
			return true;
	}
	return false;
}

/* put_cred()'s decrement is too short for a jump, so move the conditional jump after it too. */
static bool take_test(struct detour *detour, const struct kd_span *text)
{
	const u8 *code = detour->back;
	bool is_short = *code >> 4 == OP_SHORT_JCC >> 4;
	u32 size = is_short ? 2 : 2 + sizeof(s32);

	if ((!is_short && (*code != OP_ESCAPE || code[1] >> 4 != OP_JCC >> 4)) ||
	    may_be_target(code, text))
		return false;
	detour->condition = code[!is_short] & 0xf;
	detour->back += size;
	detour->size += size;
	detour->target = detour->back +
			 (is_short ? number_at(code + 1, 1) : number_at(code + 2, sizeof(s32)));
	return true;
}

static bool plan(struct detour *detour, const u8 *site, const struct kd_span *text)
{
	struct access first, second;

	if (!read_access(site, &first))
		return false;
	*detour =
		(struct detour){ .back = first.end, .base = first.base, .size = first.end - site };
	/* The site follows get_cred()'s first store, whose detour covers both instructions. */
	if (step_of(&first) > 0 && ((ulong *)site)[-1] == OFFSET__cred__non_rcu)
		return false;
	if (step_of(&first)) {
		detour->routine = step_of(&first) > 0 ? kd_cred_get : kd_cred_put;
		return detour->size >= BRANCH_SIZE || take_test(detour, text);
	}
	/* get_cred()'s first store has room for a jump. Its second stays, and is jumped over. */
	if (first.opcode != OP_STORE_CONSTANT || first.displacement != OFFSET__cred__non_rcu ||
	    first.constant || !read_access(first.end, &second) || step_of(&second) != 1 ||
	    second.base != first.base)
		return false;
	detour->routine = kd_cred_clear_and_get;
	detour->back = second.end;
	return true;
}

static u8 *put_branch(u8 *at, u8 opcode, long shift, const u8 *target)
{
	*at = opcode;
	*(s32 *)(at + 1) = target - (at + shift + BRANCH_SIZE);
	return at + BRANCH_SIZE;
}

/* Assemble the detour for a slot. Returns false if it contains a sensitive sequence. */
static bool write_slot(struct kd_slot *content, const struct detour *detour, const u8 *slot)
{
	u8 *code = memset(content->code, OP_INT3, KD_SLOT_SIZE), *at = code;
	long shift = slot - code;
	u32 size;

	*at++ = PUSH_RSI;
	*at++ = REX | REX_W | detour->base >> 3;
	*at++ = OP_LEA;
	*at++ = 2 << 6 | RSI << 3 | HAS_SIB;
	*at++ = HAS_SIB << 3 | (detour->base & 7);
	*(s32 *)at = OFFSET__cred__usage;
	at = put_branch(at + sizeof(s32), OP_CALL, shift, detour->routine);
	*at++ = POP_RSI;
	for (u32 i = 0; i < KD_SLOT_FRAMES; i++)
		content->frames[i] =
			(typeof(*content->frames)){ i < 2 ? i : at - code, 8 * (i == 1), 0 };
	if (detour->target) {
		*at++ = OP_ESCAPE;
		at = put_branch(at, OP_JCC | detour->condition, shift, detour->target);
	}
	put_branch(at, OP_JMP, shift, detour->back);
	return !kd_find_sequence(code, code + KD_SLOT_SIZE, &size);
}

/* Does an instruction start at `site`? Another module may have been loaded there by now. */
static bool is_instruction(const u8 *site)
{
	const u8 *code = kd_orc_boundary(site);
	struct kd_layout layout;

	for (; code && code < site && kd_decode_layout(code, &layout); code += layout.size)
		;
	return code == site;
}

static bool is_starting(const union module *module)
{
	return module && module->state == ENUM__module_state__MODULE_STATE_COMING;
}

/* Add a pending patch for a site, if it can be rewritten. */
static void rewrite_site(u8 *site)
{
	const union module *module = kd_module_of((ulong)site);
	struct kd_span text = module ? kd_text_of(module) : (struct kd_span){};
	struct kd_slot content;
	struct kd_patch patch;
	struct detour detour;

	if (!kd_in_span(&text, (ulong)site - sizeof(ulong)) || module == &__this_module ||
	    is_livepatch(module) || kd_copied_by(module) ||
	    module->state != ENUM__module_state__MODULE_STATE_LIVE || !is_instruction(site) ||
	    kd_slots_used >= MOST_SLOTS || !plan(&detour, site, &text) ||
	    kd_is_probed(site, detour.back - site) || kd_patches_within(site, detour.back, 0, 0) ||
	    kd_attached_within((ulong)site, (ulong)detour.back))
		return;
	kd_patch_init(&patch, site, detour.size, KD_PATCH_REWRITE);
	memset(patch.new, OP_INT3, patch.size);
	*patch.new = OP_JMP;
	while ((patch.slot = kd_slot_next(patch.slot)))
		if (kd_patch_aim(&patch, 1, patch.slot) &&
		    write_slot(&content, &detour, patch.slot)) {
			kd_slot_take(patch.slot, &content, site, patch.size, false);
			kd_patch_add(&patch);
			return;
		}
}

/* A site that will never be rewritten keeps its entry, so that its faults wake no thread. */
static void settle(ulong *noted, ulong address)
{
	bool is_free = kd_patches_within((u8 *)address, (u8 *)address + 1, 0, 0) ||
		       is_starting(kd_module_of(address));
	struct kd_held held = kd_creds_enter();

	__atomic_compare_exchange_n(noted, &address, is_free ? 0 : address & ~FRESH, false,
				    __ATOMIC_RELAXED, __ATOMIC_RELAXED);
	kd_leave(held);
}

static void begin_round(void)
{
	if (kd_slots_used >= MOST_SLOTS)
		kd_patches_collect();
	for (u32 i = 0; i < ARRAY_SIZE(tried); i++)
		if ((tried[i] = READ_ONCE(kd_sealed->count_sites[i])) & FRESH)
			rewrite_site((u8 *)tried[i]);
	has_traps = kd_patches_write_traps();
}

static void end_round(void)
{
	/* A module that is being freed is on no list, and only this lock keeps its code mapped. */
	kd_pages_lock();
	kd_patches_replace_traps();
	kd_pages_unlock();
	for (u32 i = 0; i < ARRAY_SIZE(tried); i++)
		if (tried[i] & FRESH)
			settle(&kd_sealed->count_sites[i], tried[i]);
}

/* A die notifier, in the kernel's int3 handler: send a task that hit our trap to its slot. */
static int follow_trap(union notifier_block *block __unused, ulong event, void *arguments)
{
	struct pt_regs *regs = kd_breakpoint_regs(event, arguments);
	const u8 *slot = regs ? kd_patches_slot_of_trap(regs->ip - 1) : NULL;

	if (!slot)
		return NOTIFY_DONE;
	regs->ip = (ulong)slot;
	return NOTIFY_STOP;
}

static bool is_any_fresh(void)
{
	kd_for_each(noted, kd_sealed->count_sites,
		    kd_sealed->count_sites + (1 << KD_COUNT_SITE_BITS))
		if (READ_ONCE(*noted) & FRESH)
			return true;
	return false;
}

/* Runs in the patch thread. Stops no CPU, and holds no lock while tasks leave the old code. */
long kd_count_sites_rewrite(void)
{
	static union notifier_block notifier __core_writes;

	if (!READ_ONCE(kd_creds_on) || !is_any_fresh())
		return 0;
	notifier.notifier_call = follow_trap;
	notifier.priority = __INT_MAX__;
	register_die_notifier(&notifier);
	kd_rewrite_with(begin_round);
	if (has_traps)
		synchronize_rcu_tasks();
	kd_rewrite_with(end_round);
	unregister_die_notifier(&notifier);
	return 0;
}
