// SPDX-License-Identifier: GPL-2.0
/*
 * Patch the returns of checked functions to consult the shadow stack. The kernel reserves five
 * bytes at each for a jump to its return thunk, and at boot has left that jump or written a ret.
 */
#include "kernel/kprobes.h"
#include "tables/functions.h"
#include "pks/rights.h"
#include "rewrite/rewrite.h"
#include "views/views.h"

#define PLAIN_RETURN "\xc3\xcc\xcc\xcc\xcc"
#define PAGES_PER_STOP 128

enum {
	/* What a patched return was before. */
	WAS_PLAIN = 1,
	WAS_JUMP = 2,
	TO_CHANGE = 4,
};

/* The return sites, as sorted offsets from _stext. */
extern const u32 kd_returns[];

static u8 states[KD_RETURNS], page[PAGE_SIZE];
static const u8 *thunk;
static u32 patched;

static u8 *site_of(u32 index)
{
	return (u8 *)_stext + kd_returns[index];
}

static const u8 *target_of(const u8 *site)
{
	return *site == OP_JMP ? site + BRANCH_SIZE + *(const s32 *)(site + 1) : NULL;
}

static bool is_ours(const u8 *site)
{
	return target_of(site) == (u8 *)kd_view_return;
}

static u32 form_of(const u8 *site)
{
	if (!memcmp(site, PLAIN_RETURN, BRANCH_SIZE))
		return WAS_PLAIN;
	if (!thunk && in_kernel_text((ulong)target_of(site)))
		thunk = target_of(site);
	return thunk && target_of(site) == thunk ? WAS_JUMP : 0;
}

/* No patch or kprobe may hold a copy of the site's bytes. `clear_until` saves repeated searches. */
static bool is_free(const u8 *site, ulong *clear_until)
{
	if ((ulong)site + BRANCH_SIZE > *clear_until &&
	    !kd_patches_within(site, site + PAGE_SIZE, 0, 0))
		*clear_until = (ulong)site + PAGE_SIZE;
	return ((ulong)site + BRANCH_SIZE <= *clear_until ||
		!kd_patches_within(site, site + BRANCH_SIZE, 0, 0)) &&
	       !kd_is_probed(site, BRANCH_SIZE);
}

static bool forms_no_sequence(u8 *site)
{
	struct kd_patch patch;

	kd_patch_init(&patch, site, BRANCH_SIZE, 0);
	patch.new[0] = OP_JMP;
	return kd_patch_aim(&patch, 1, kd_view_return);
}

static void change(u32 index, u8 *bytes)
{
	const u8 *site = site_of(index);
	u32 was = states[index] & ~TO_CHANGE;

	states[index] = was ? 0 : form_of(site);
	patched += was ? -1 : 1;
	if (was == WAS_PLAIN) {
		memcpy(bytes, PLAIN_RETURN, BRANCH_SIZE);
		return;
	}
	*bytes = OP_JMP;
	*(s32 *)(bytes + 1) = (was ? thunk : (u8 *)kd_view_return) - site - BRANCH_SIZE;
}

/* All CPUs stopped. Each text_poke() switches address spaces, so write a page's worth at a time. */
static int write_changes(void *next)
{
	u32 index = *(u32 *)next;

	for (u32 pages = 0; index < KD_RETURNS && pages < PAGES_PER_STOP;) {
		u8 *start = site_of(index);
		ulong size = 0;

		if (!(states[index] & TO_CHANGE)) {
			index++;
			continue;
		}
		for (; index < KD_RETURNS; index++) {
			ulong end = site_of(index) + BRANCH_SIZE - start;

			if (end > sizeof(page))
				break;
			if (!(states[index] & TO_CHANGE))
				continue;
			memcpy(page + size, start + size, end - size);
			change(index, page + end - BRANCH_SIZE);
			size = end;
		}
		text_poke(start, page, size);
		pages++;
	}
	*(u32 *)next = index;
	return 0;
}

static bool choose(bool (*is_wanted)(u32 function), bool may_add)
{
	ulong clear_until = 0;
	bool any = false;

	for (u32 index = 0; index < KD_RETURNS; index++) {
		u8 *site = site_of(index);
		bool wanted = is_wanted(kd_function_at((ulong)site));

		states[index] &= ~TO_CHANGE;
		if (states[index] ? !wanted && is_ours(site) && is_free(site, &clear_until)
				  : wanted && may_add && is_free(site, &clear_until) &&
					    form_of(site) && forms_no_sequence(site)) {
			states[index] |= TO_CHANGE;
			any = true;
		}
	}
	return any;
}

void kd_returns_follow(bool (*is_wanted)(u32 function), bool may_add)
{
	u32 previous;
	bool any;

	kd_lock_kprobes();
	cpus_read_lock();
	mutex_lock(&text_mutex);
	previous = kd_open(KD_RIGHTS_MONITOR);
	any = choose(is_wanted, may_add);
	/* A newly checked function may have been entered unseen, over a stale shadow frame. */
	if (any && may_add)
		WRITE_ONCE(kd_view_epoch, kd_view_epoch + 1);
	kofferdam_close(previous);
	for (u32 next = 0; any && next < KD_RETURNS;)
		any = !kd_patch_stopped(write_changes, &next);
	mutex_unlock(&text_mutex);
	cpus_read_unlock();
	kd_unlock_kprobes();
}

/* Call this for functions in rising order, with `*next` starting at 0. */
bool kd_has_patched_return(u32 function, u32 *next)
{
	while (*next < KD_RETURNS &&
	       (!(states[*next] & ~TO_CHANGE) || kd_function_at((ulong)site_of(*next)) < function))
		++*next;
	return *next < KD_RETURNS && kd_function_at((ulong)site_of(*next)) == function;
}

u32 kd_returns_patched(void)
{
	return patched;
}

/* Also needs text_mutex. A site under another patch of ours is restored when that patch goes. */
void kd_returns_status(struct kd_status *status)
{
	for (u32 index = 0; patched && index < KD_RETURNS; index++) {
		const u8 *site = site_of(index);

		if (!(states[index] & ~TO_CHANGE))
			continue;
		if (kd_is_probed(site, BRANCH_SIZE))
			status->probed_sites++;
		else if (!is_ours(site) && !kd_patches_within(site, site + BRANCH_SIZE, 0, 0))
			status->changed_sites++;
	}
}
