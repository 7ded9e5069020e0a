// SPDX-License-Identifier: GPL-2.0
/*
 * Adopt the creds from before apply. They stay where they are, since the kernel compares their
 * addresses, and their pages get the sealed key. No list leads to them all, so they are recognised
 * by their content.
 */
#include "pks/pages.h"
#include "creds/creds.h"

#define FIRST_ROOM 4096
#define MOST_REFERENCES (1 << 30)
#define PAGES_IN_A_TURN (1 << 15)

union slab_debug {
	MEMBER(kmem_cache, red_left_pad, u32);
};

extern const char init_user_ns[], userns_operations[];
void key_change_session_keyring(void *work);
void __put_cred(union cred *cred);

/* The adopted creds, sorted by address. None goes back to the kernel before a revert. */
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

/* A blank cred waits for a task to fill it in, and its rcu_head is in use as that task's work. */
static bool is_blank(const union cred *cred __unused)
{
#if HAS__key_change_session_keyring
	return cred->owner == (ulong)key_change_session_keyring;
#else
	return false;
#endif
}

/* The page may be freed meanwhile. In an uncommitted cred, `user` need not match `uid`. */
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

static bool append(struct kd_early_creds *found, ulong address)
{
	if (found->count == found->room) {
		ulong room = found->room ? 2 * found->room : FIRST_ROOM;
		ulong *addresses = vzalloc(room * sizeof(*addresses));

		if (!addresses)
			return false;
		memcpy(addresses, found->addresses, found->count * sizeof(*addresses));
		vfree(found->addresses);
		*found = (struct kd_early_creds){ addresses, found->count, room };
	}
	found->addresses[found->count++] = address;
	return true;
}

/* KFENCE and slab debugging lay objects out their own way, so try every word of the slab. */
static bool search_slab(const union page *slab, struct kd_early_creds *found)
{
	ulong at = page_address(slab), end = at + kd_slab_bytes(slab);

	if (kd_key_at(at) != KD_KEY_HEAP)
		return true;
	while (at + sizeof(union cred) <= end) {
		bool is_one = is_cred(at);

		/* The pool may have taken the slab meanwhile. */
		if (is_one && kd_key_at(at) == KD_KEY_HEAP && !append(found, at))
			return false;
		at += is_one ? sizeof(union cred) : sizeof(ulong);
	}
	return true;
}

static bool search_frames(ulong frame, ulong end, struct kd_early_creds *found)
{
	for (ulong mapped = 0; frame < end; frame++) {
		const union page *page = vmemmap_base + frame;

		if ((ulong)page >= mapped && !kd_walk((ulong)page, &mapped))
			frame = (union page *)mapped - vmemmap_base - 1;
		else if (READ_ONCE(page->slab_cache) == cred_jar && !search_slab(page, found))
			return false;
	}
	return true;
}

/*
 * List the creds from before apply. The pool is on, so none is added or goes back to the kernel.
 * This reads every struct page, so it runs without kd_lock, and uses nothing that a revert frees.
 */
bool kd_creds_find(struct kd_early_creds *found)
{
	bool is_whole = true;

	for (ulong frame = 0; is_whole && frame < max_pfn; frame += PAGES_IN_A_TURN) {
		ulong end = frame + PAGES_IN_A_TURN;

		get_online_mems();
		is_whole = search_frames(frame, end < max_pfn ? end : max_pfn, found);
		put_online_mems();
		kd_yield();
	}
	return is_whole;
}

static bool key_cred(ulong address)
{
	ulong start = address & PAGE_MASK, last = address + sizeof(union cred) - 1;

	return (kd_key_at(start) == KD_KEY_SEALED && kd_key_at(last) == KD_KEY_SEALED) ||
	       kd_retag(start, last + 1 - start, KD_KEY_SEALED);
}

/* A dead cred's list link overlays `owner`, so write `owner` only while holding a reference. */
static void mark_early(union cred *cred)
{
	u32 previous = kd_creds_open();
	kd_usage *usage = kd_usage_of(cred), count = READ_ONCE(*usage);

	while (count && !__atomic_compare_exchange_n(usage, &count, count + 1, false,
						     __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
		;
	if (count && !is_blank(cred)) {
		cred->owner = KD_UNCOMMITTED_EARLY;
		cred->maker = 0;
	}
	if (count && !atomic_add(*usage, -1))
		__put_cred(cred);
	kd_creds_close(previous);
}

/* Key the creds found. Takes over the list, unless a failed attempt left one. Needs kd_lock. */
bool kd_creds_adopt(struct kd_early_creds *found)
{
	/* Publish the list before the keys: a keyed page that is not on it is the pool's. */
	if (!adopted) {
		kd_set(adopted, found->addresses);
		kd_set(kd_adopted_count, found->count);
		found->addresses = NULL;
	}
	if (!kd_retag((ulong)adopted, kd_adopted_count * sizeof(*adopted), KD_KEY_MONITOR))
		return false;
	kd_for_each(address, adopted, adopted + kd_adopted_count) {
		if (!key_cred(*address))
			return false;
		mark_early((void *)*address);
		kd_yield();
	}
	return true;
}

void kd_creds_disown(void)
{
	kd_adopted_count = 0;
	vfree(adopted);
	adopted = NULL;
}

/* The last adopted cred that starts at or before `address`, or 0. Any context, from here on. */
static ulong adopted_before(ulong address)
{
	ulong count = load_acquire(kd_adopted_count);
	const ulong *row = adopted;

	for (; count > 1; count -= count / 2)
		if (row[count / 2] <= address)
			row += count / 2;
	return count && *row <= address ? *row : 0;
}

/* The cred from before apply that starts at an address, or NULL. */
union cred *kd_adopted_cred(ulong address)
{
	return adopted_before(address) == address ? (void *)address : NULL;
}

bool kd_is_adopted_page(ulong address)
{
	return adopted_before(address | ~PAGE_MASK) + sizeof(union cred) > (address & PAGE_MASK);
}

/* The sealed cred, possibly an unused one, that holds this byte of the direct map; or NULL. */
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
