// SPDX-License-Identifier: GPL-2.0
/* Switch the strict level on and off, and follow its modules. Most of this needs kd_lock. */
#include "pks/domain.h"
#include "pks/pages.h"
#include "state/loaded.h"
#include "heap/strict/private.h"
#include "report/observe.h"
#include "strict/strict.h"

/* For each exit gate of a strict module: its compartment's rights, and where the gate resumes. */
u32 kd_departure_rights[KD_DEPARTURES];
ulong kd_departures[KD_DEPARTURES];
/* For each module, the start of its text. The pages lock guards all three arrays. */
static ulong texts[KD_MODULES];

extern char kd_store_departed[];

/* What a strict module allocated with no keys is in the general heap, which it could not write. */
bool kd_strict_refuses(char *refusal)
{
	kd_for_each(row, kd_sgt.modules, kd_sgt.modules_end)
		if (kd_has_strict_level(row) && kd_loaded(row)->module) {
			snprintf(
				refusal, KD_REFUSAL_SIZE,
				"%s is strict, and was loaded with no keys; unload it, apply, and load it again",
				row->name);
			return true;
		}
	return false;
}

/* Starts last, since strict rights cannot write a stack that lacks its key. */
int kd_strict_start(void)
{
	if (!kd_stacks_key() || !kd_stacks_refill() || kd_observe_open())
		return -ENOMEM;
	kd_stacks_deal();
	/* Forget the exits of earlier modules, which were freed while no hook was in. */
	kd_pages_lock();
	kd_for_each(text, texts, texts + KD_MODULES)
		kd_strict_forget(*text);
	kd_pages_unlock();
	kd_set(kofferdam_strict, KD_RIGHTS_CORE);
	return 0;
}

/* Stops first. A task that has slept since the store below has not taken strict rights again. */
void kd_strict_stop(void)
{
	kd_set(kofferdam_strict, KD_DISARMED);
	synchronize_rcu_tasks();
}

/* Record a rewritten module's exits. They outlast its unloading: it can run until it is freed. */
void kd_strict_follow(const struct kd_sgt_module *row)
{
	const struct kd_loaded *loaded = kd_loaded(row);
	u32 previous;

	if (!kd_has_strict_level(row))
		return;
	kd_pages_lock();
	previous = kd_open(KD_RIGHTS_MONITOR);
	texts[row - kd_sgt.modules] = loaded->text.start;
	kd_departures[KD_EXITS + kd_compartment_of(row)->strict_index] = (ulong)kd_store_departed;
	store_release(kd_departure_rights[KD_EXITS + kd_compartment_of(row)->strict_index],
		      kd_rights_of(row));
	kd_for_each_row(exit, kd_sgt.exits, row->exits) {
		kd_departures[exit - kd_sgt.exits] = loaded->gates.start + exit->departed;
		store_release(kd_departure_rights[exit - kd_sgt.exits],
			      exit->departed ? kd_rights_of(row) : 0);
	}
	kofferdam_close(previous);
	kd_pages_unlock();
}

/* A module's area is being freed, so no exit gate may resume there. Needs only the pages lock. */
void kd_strict_forget(ulong area)
{
	kd_for_each(row, kd_sgt.modules, kd_sgt.modules_end)
		if (texts[row - kd_sgt.modules] == area)
			kd_for_each_row(exit, kd_sgt.exits, row->exits)
				kd_set(kd_departure_rights[exit - kd_sgt.exits], 0);
}

/* A page of static data is private if a private variable is on it. */
u32 kd_strict_data_key(const struct kd_sgt_module *row, ulong page)
{
	const struct kd_descriptor *descriptor = kd_loaded(row)->descriptor;

	if (!kd_is_private_key(kd_rest_of(row)->key))
		return kd_rest_of(row)->key;
	if (!kd_routine_shares(kd_rest_of(row)))
		kd_for_each_span(span, descriptor, KD_SPANS_PRIVATE)
			if (span->start < page + PAGE_SIZE && page < span->start + span->size)
				return kd_compartment_of(row)->key;
	return kd_compartment_of(row)->open_key;
}

void kd_strict_status(struct kd_status *status)
{
	status->traced = kd_strict_is_on() && READ_ONCE(kd_strict_traced);
}
