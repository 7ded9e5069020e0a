// SPDX-License-Identifier: GPL-2.0
/*
 * The monitor's readers of tables in user space, under the sanitizers. Standard input has tables,
 * each after its kind and its size. Whatever is taken is then used as the monitor would use it.
 */
#include "memory.h"
#include "pks/domain.h"
#include "pks/owner.h"
#include "state/in_force.h"
#include "state/state.h"
#include "main/policy_store.h"

void *malloc(ulong size);
void *calloc(ulong count, ulong size);
void free(void *data);
long read(int file, void *data, ulong size);
int dprintf(int file, const char *format, ...);
ulong crc32(ulong crc, const void *data, u32 size);
int kofferdam_offer_policy(const void *data, ulong size);

union mutex kd_lock;
bool kd_keyed, kd_software, kd_locked;
u32 kofferdam_core;
const struct kd_rules *kd_rules;
static volatile ulong sink;

u32 crc32_le(u32 crc, const void *data, ulong size)
{
	return ~crc32(~crc, data, size);
}

void *vzalloc(ulong size)
{
	return calloc(size, 1);
}

void vfree(const void *data)
{
	free((void *)data);
}

static void use_name(u32 name)
{
	for (const char *at = kd_sgt.pool + name; *at; at++)
		sink++;
}

static void use_fingerprint(const u8 *step)
{
	for (; *step >> KD_COUNT_BITS != KD_STEP_CHECK || !(*step % (1 << KD_COUNT_BITS)); step++)
		if (*step >> KD_COUNT_BITS == KD_STEP_CHECK)
			step += sizeof(u32);
}

static void use_form(const struct kd_sgt_form *form)
{
	kd_for_each_row(gate, kd_sgt.gates, form->gates)
		sink += gate->offset;
	use_fingerprint((const u8 *)kd_sgt.pool + form->fingerprint);
	use_fingerprint((const u8 *)kd_sgt.pool + form->init_fingerprint);
}

static void use_sgt(void)
{
	static volatile char keys[KD_KEYS], allocators[KD_ALLOCATORS];

	kd_for_each(module, kd_sgt.modules, kd_sgt.modules_end) {
		sink += !kd_sgt_find(module->name) + kd_domain_with(kd_rights_of(module)).number;
		kd_for_each_key(key, kd_compartment_of(module))
			keys[key] = *kd_key_name(key);
		for (u32 i = 0; i < module->build_id.size; i++)
			sink += module->build_id.bytes[i];
		use_form(&module->rewritten);
		use_form(&module->attached);
		kd_for_each_row(exit, kd_sgt.exits, module->exits) {
			use_name(exit->name);
			sink += keys[exit->key] + kd_sgt.modules[exit->module].compartment;
			sink += exit->way ? allocators[exit->allocator] : 0;
		}
		kd_for_each_row(entry, kd_sgt.entries, module->entries)
			use_name(entry->name);
		kd_for_each_row(call, kd_sgt.calls, module->calls)
			for (u32 i = 0; i < call->opcode_size; i++)
				sink += call->opcode[i] + kd_sgt.exits[call->exit].is_indirect;
		kd_for_each_row(grant, kd_sgt.named_grants, module->named_grants)
			use_name(grant->name);
		kd_for_each_row(routine, kd_sgt.routines, module->routines) {
			use_name(routine->name);
			sink += keys[routine->key];
		}
	}
}

static void use_policy(const struct kd_policy *policy)
{
	kd_for_each(function, policy->functions, policy->functions_end)
		kd_for_each_row(test, policy->tests, function->tests) {
			sink += policy->hits[test - policy->tests];
			for (u32 i = 0; i < test->depth; i++)
				sink += test->offsets[i];
			kd_for_each_row(range, policy->ranges, test->ranges)
				sink += range->high;
		}
	for (u32 number = 0; number < kd_core_number(); number++)
		sink += kd_policy_lets_call(policy, number, (ulong)_stext);
	kd_for_each(permit, policy->permits, policy->permits_end)
		sink += permit->cache == KD_ANY_CACHE ? 0 : *policy->caches[permit->cache].name;
	kd_for_each(seal, policy->seals, policy->seals_end)
		kd_for_each_row(writer, policy->writers, seal->writers)
			sink += writer->size;
	sink += !kd_policy_denial(policy, 3) + kd_policy_fails(policy, kd_sgt.entries);
	sink += kd_policy_shares(policy, 3) + kd_policy_spares(policy, 3);
	sink += kd_policy_trusts(policy, "one") + kd_policy_mentions(policy, "one");
}

static bool takes(u32 is_policy, const void *data, u32 size)
{
	const struct kd_policy_header *header = data;

	if (is_policy ? kofferdam_offer_policy(data, size)
		      : kd_sgt_load(data, size) || kd_domains_check())
		return false;
	if (is_policy)
		use_policy(kd_policy_named(header->preamble.identity));
	else
		use_sgt();
	return true;
}

/* It prints a letter for each table: taken or refused. A policy needs the SGT that came last. */
int main(void)
{
	static void *held[2];

	for (u32 head[2]; read(0, head, sizeof(head)) == sizeof(head);) {
		free(held[*head]);
		held[*head] = malloc(head[1]);
		if (read(0, held[*head], head[1]) != head[1])
			return 1;
		dprintf(1, takes(*head, held[*head], head[1]) ? "t" : "r");
	}
	return 0;
}
