// SPDX-License-Identifier: GPL-2.0
/*
 * Count, in audit mode, the accesses that the strict level would stop, for `kofferdam learn`. There
 * are far more than the ring of events holds. Nothing is decided by these counts.
 */
#include "report/observe.h"
#include "judge/strict/edge.h"

#define BITS 12
#define PROBES 64
/* A row of this kind only remembers that an event has been reported. */
#define REPORTED (~0u)

static struct record {
	/* `identity` is a hash of the rest, or 0 in a free row. `count` is set last. */
	u32 identity, kind;
	u32 subject, memory;
	u32 offset, size, object_size;
	char cache[KD_NAME_SIZE];
	/* Only in a row of the kind REPORTED. */
	char policy[KD_IDENTITY_SIZE];
	ulong count;
} *records;

/* Needs kd_lock. */
int kd_strict_records_init(void)
{
	if (!records)
		kd_set(records, vzalloc(sizeof(*records) << BITS));
	return records ? 0 : -ENOMEM;
}

void kd_strict_records_exit(void)
{
	vfree(records);
}

enum outcome {
	KNOWN,
	ADDED,
	NO_ROOM,
};

/* Two CPUs that add one record at once may get a row each: neither can wait for the other. */
static enum outcome add(const struct record *new)
{
	const ulong size = (const char *)&new->count - (const char *)&new->kind;
	u32 identity = crc32_le(0, &new->kind, size) ?: 1;

	for (u32 i = 0; i < PROBES; i++) {
		struct record *row = &records[(identity + i) % (1 << BITS)];
		u32 found = 0;

		if (__atomic_compare_exchange_n(&row->identity, &found, identity, false,
						__ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
			memcpy(&row->kind, &new->kind, size);
			atomic_add(row->count, 1);
			return ADDED;
		}
		if (found == identity && load_acquire(row->count) &&
		    !memcmp(&row->kind, &new->kind, size)) {
			atomic_add(row->count, 1);
			return KNOWN;
		}
	}
	return NO_ROOM;
}

/*
 * Count an audit record. `subject` indexes the SGT's routines, or for KD_SEEN_POINTER its exits.
 * Returns whether to report an event too: once for each policy, at any offset. Interrupts off.
 */
bool kd_strict_record(enum kd_seen kind, u32 subject, const struct kd_location *where, ulong size)
{
	const struct kd_rules *rules = load_acquire(kd_rules);
	struct record new;

	if (!rules || !load_acquire(records))
		return true;
	memset(&new, 0, sizeof(new));
	new.kind = kind;
	new.subject = subject;
	if (where) {
		new.memory = where->memory;
		for (u32 i = 0; where->name && where->name[i] && i < KD_NAME_SIZE - 1; i++)
			new.cache[i] = where->name[i];
	}
	/* Offsets mean nothing where objects of many types lie together. */
	if (where && where->memory <= KD_MEMORY_PER_CPU_VARIABLE && !kd_is_kmalloc(where->name)) {
		new.offset = where->offset;
		new.size = size;
		new.object_size = where->size;
	}
	if (add(&new) == NO_ROOM)
		kd_observe_loss();
	new.offset = new.object_size = 0;
	new.size = kind;
	new.kind = REPORTED;
	memcpy(new.policy, rules->policy->header->preamble.identity, KD_IDENTITY_SIZE);
	return add(&new) != KNOWN;
}

static const struct kd_sgt_module *module_of(u32 routine)
{
	const struct kd_sgt_module *row = kd_sgt.modules;

	while (routine - row->routines.first >= row->routines.count)
		row++;
	return row;
}

/* The first record from the observation's index on. Indices follow kd_get_observation()'s. */
bool kd_get_strict_record(struct kd_observation *observation)
{
	u32 first = kd_observation_rows();

	for (; records && observation->index - first < 1 << BITS; observation->index++) {
		const struct record *row = &records[observation->index - first];
		bool is_exit;
		const struct kd_sgt_module *module;
		u32 subject;

		if (!(observation->count = load_acquire(row->count)) || row->kind == REPORTED)
			continue;
		/* Check the row: a compartment that is not strict could have written it. */
		is_exit = (observation->kind = READ_ONCE(row->kind)) == KD_SEEN_POINTER;
		if ((subject = READ_ONCE(row->subject)) >= (is_exit ? KD_EXITS : KD_ROUTINES))
			continue;
		module = is_exit ? &kd_sgt.modules[kd_sgt.exits[subject].module]
				 : module_of(subject);
		kd_observation_name(observation, module,
				    kd_sgt.pool + (is_exit ? kd_sgt.exits[subject].name
							   : kd_sgt.routines[subject].name));
		observation->memory = row->memory;
		observation->offset = row->offset;
		observation->size = row->size;
		observation->object_size = row->object_size;
		memcpy(observation->cache, row->cache, KD_NAME_SIZE);
		return true;
	}
	return false;
}
