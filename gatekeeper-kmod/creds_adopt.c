// SPDX-License-Identifier: GPL-2.0
/*
 * The creds from before apply stay where they are, since the kernel compares their addresses, and
 * their pages get the key. No list leads to them all, so they are told by their content.
 */
#include "monitor.h"

#define FIRST_ROOM 4096
#define MOST_REFERENCES (1 << 30)
#define PAGES_IN_A_TURN (1 << 15)

union slab_debug {
	MEMBER(kmem_cache, red_left_pad, u32);
};

extern const char init_user_ns[], userns_operations[];
void key_change_session_keyring(void *work);

/* In the order of their addresses. None goes back to the kernel before a revert. */
static ulong *adopted;
ulong kd_adopted_count;

static bool is_user_namespace(const char *pointer)
{
#if HAS__userns_operations
	const char *ops;

	if (!copy_from_kernel_nofault(&ops, pointer + OFFSET__user_namespace__ns__ops,
				      sizeof(ops)) &&
	    ops == userns_operations)
		return true;
#endif
	return pointer == init_user_ns;
}

/* It waits for a task to fill it in, and its rcu_head is in use for that. */
static bool is_blank(const union cred *cred __unused)
{
#if HAS__key_change_session_keyring
	return cred->owner == (ulong)key_change_session_keyring;
#else
	return false;
#endif
}

/* The page may be freed meanwhile. In a draft, `user` need not be that of `uid`. */
static bool is_cred(ulong address)
{
	union cred cred;
	kd_usage usage;

	if (copy_from_kernel_nofault(&cred, (void *)address, sizeof(cred)))
		return false;
	usage = *(kd_usage *)kd_usage_of(&cred);
	return usage > 0 && usage < MOST_REFERENCES &&
	       (is_blank(&cred) || ((long)cred.user < 0 && is_user_namespace(cred.user_ns)));
}

/* KFENCE and the cache's own debugging place objects their own way, so each word is tried. */
static ulong search_slab(const union page *slab, ulong *list, ulong count, ulong room)
{
	ulong at = page_address(slab), end = at + kd_slab_bytes(slab);

	if (kd_key_at(at) != KD_KEY_HEAP)
		return count;
	while (at + sizeof(union cred) <= end) {
		bool is_one = is_cred(at);

		if (is_one && count++ < room)
			list[count - 1] = at;
		at += is_one ? sizeof(union cred) : sizeof(ulong);
	}
	return count;
}

/* Returns how many there are, which may be more than fit. */
static ulong search(ulong *list, ulong room)
{
	ulong count = 0, mapped = 0;

	for (ulong frame = 0; frame < max_pfn; frame++) {
		const union page *page = vmemmap_base + frame;

		if (frame % PAGES_IN_A_TURN == 0)
			kd_yield();
		if ((ulong)page >= mapped && !kd_walk((ulong)page, &mapped))
			frame = (union page *)mapped - vmemmap_base - 1;
		else if (READ_ONCE(page->slab_cache) == cred_jar)
			count = search_slab(page, list, count, room);
	}
	return count;
}

static bool key(ulong address)
{
	ulong start = address & PAGE_MASK, last = address + sizeof(union cred) - 1;

	return (kd_key_at(start) == KD_KEY_SEALED && kd_key_at(last) == KD_KEY_SEALED) ||
	       kd_retag(start, last + 1 - start, KD_KEY_SEALED);
}

/* Needs kd_lock. The pool is on, so none is added to them. */
int kd_creds_adopt(void)
{
	ulong room, count = FIRST_ROOM, *list = NULL;

	do {
		vfree(list);
		if (!(list = vzalloc((room = count + count / 8) * sizeof(*list))))
			return -ENOMEM;
		get_online_mems();
		count = search(list, room);
		put_online_mems();
	} while (count > room);
	/* The list comes before the keys: a page that has the key and is not on it is the pool's.
	 */
	kd_set(adopted, list);
	kd_set(kd_adopted_count, count);
	if (!kd_retag((ulong)list, room * sizeof(*list), KD_KEY_MONITOR))
		return -ENOMEM;
	kd_for_each(address, list, list + count) {
		union cred *cred = (void *)*address;
		struct kd_held held;

		if (!key(*address))
			return -ENOMEM;
		held = kd_creds_enter();
		/* A dead one is on a list by that word, which is changed under this lock. */
		kd_spin_lock(&kd_vault->locked);
		if (READ_ONCE(*(kd_usage *)kd_usage_of(cred)) && !is_blank(cred))
			cred->owner = KD_DRAFT_EARLY;
		store_release(kd_vault->locked, false);
		kd_leave(held);
	}
	return 0;
}

void kd_creds_disown(void)
{
	kd_adopted_count = 0;
	vfree(adopted);
	adopted = NULL;
}

/* The last one that starts at or before an address, or 0. The rest runs in any context. */
static ulong adopted_before(ulong address)
{
	ulong count = load_acquire(kd_adopted_count);
	const ulong *row = adopted;

	for (; count > 1; count -= count / 2)
		if (row[count / 2] <= address)
			row += count / 2;
	return count && *row <= address ? *row : 0;
}

bool kd_is_adopted_page(ulong address)
{
	return adopted_before(address | ~PAGE_MASK) + sizeof(union cred) > (address & PAGE_MASK);
}

/* The sealed cred that holds this byte of the direct map, or NULL. It may be unused. */
union cred *kd_cred_at(ulong address)
{
	const union page *slab;
	ulong start;

	if (!in_direct_map(address) || kd_key_at(address) != KD_KEY_SEALED)
		return NULL;
	if (kd_is_adopted_page(address)) {
		start = adopted_before(address);
	} else {
		slab = head_page(page_at(address));
		if (slab->slab_cache != cred_jar)
			return NULL;
		start = address - (address - page_address(slab)) % cred_jar->size +
			((union slab_debug *)cred_jar)->red_left_pad;
		if (start + sizeof(union cred) > page_address(slab) + kd_slab_bytes(slab))
			return NULL;
	}
	return address - start < sizeof(union cred) ? (void *)start : NULL;
}

/*
 * All CPUs stopped, with the key open. The first pass finds those that tasks have, which are no
 * drafts. The second finds who may be filling in the others for a module: it holds their address.
 */
void kd_creds_claim(const union task_struct *task, bool is_second_pass)
{
	union cred *cred = kd_creds_of(task)->real_cred;
	const ulong *word = *(ulong **)(task->bytes + OFFSET__task_struct__thread__sp);

	if (!is_second_pass && kd_cred_at((ulong)cred) == cred)
		cred->owner = 0;
	if (!is_second_pass || task->bytes[OFFSET__task_struct__on_cpu] ||
	    !*(void **)(task->bytes + OFFSET__task_struct__stack))
		return;
	for (; (ulong)word % KD_THREAD_SIZE; word++) {
		if (!(cred = (void *)*word) || adopted_before(*word) != *word ||
		    !(cred->owner & KD_DRAFT_EARLY))
			continue;
		if (cred->owner == KD_DRAFT_EARLY)
			cred->owner = kd_token_of(task) | KD_DRAFT_FLAGS;
		else if (cred->owner != (kd_token_of(task) | KD_DRAFT_FLAGS))
			cred->owner = ~0UL;
	}
}
