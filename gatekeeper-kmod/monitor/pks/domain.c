// SPDX-License-Identifier: GPL-2.0
/* Which rights each compartment of the switch gate table has. */
#include "pks/domain.h"
#include "pks/strict/level.h"
#include "pks/vkeys/vkeys.h"

/* Compartments with virtual keys come last in the table, in the order of their keys. */
static bool is_sound_vkey(const struct kd_sgt_compartment *vkey, bool has_predecessor)
{
	u32 key = vkey->key, word = KD_RIGHTS_OPEN | KD_WRITE_DISABLE(KD_KEY_CORE) | KD_IS_VKEY;

	return key < KD_OWNERS && vkey->open_key == key && vkey->last_key == key &&
	       (!has_predecessor || vkey[-1].key < key) && !vkey->opened &&
	       vkey->rights == (word | key << KD_VKEY_SHIFT) && !vkey->name[KD_NAME_SIZE - 1];
}

/* Returns what is wrong with the keys and rights in the table, or NULL. */
const char *kd_domains_check(void)
{
	const struct kd_sgt *sgt = &kd_sgt;
	u32 used = 0, strict = 0, sharing_groups = 0, opened = 0;

	kd_for_each(compartment, sgt->compartments, sgt->compartments_end) {
		u32 key = compartment->key, open = compartment->open_key,
		    last = compartment->last_key;
		u32 closed = KD_RIGHTS_CORE | KD_WRITE_DISABLE(KD_KEY_CORE);

		if (kd_is_vkey(key)) {
			if (!is_sound_vkey(compartment, compartment > sgt->compartments))
				return "a virtual key has no number of its own";
			used = ~0u;
			continue;
		}
		if (key < KD_KEY_FIRST_COMPARTMENT || key > open || open > last ||
		    last >= KD_KEY_FIRST_SHARED || used >> key ||
		    open != key + kd_is_private_key(key) || (key == open && open != last))
			return "a compartment has no key of its own";
		used |= 1u << last;
		for (u32 other = KD_KEY_FIRST_COMPARTMENT; other < KD_KEYS; other++)
			if (other < key || other > last)
				closed |= KD_WRITE_DISABLE(other);
			else if (other > open)
				sharing_groups |= KD_WRITE_DISABLE(other);
		if (key != open)
			closed = (closed | KD_IS_STRICT) & ~(3u << 2 * key);
		if (compartment->rights != (closed & ~compartment->opened) ||
		    compartment->name[KD_NAME_SIZE - 1] || compartment->strict_index != strict)
			return "a compartment has the wrong rights";
		strict += key != open;
		opened |= compartment->opened;
	}
	if (opened != sharing_groups)
		return "a compartment has a key outside its sharing groups";
	return NULL;
}

struct kd_domain kd_compartment_with(u32 rights)
{
	if (kd_vkey_of(rights))
		return (struct kd_domain){ kofferdam_vkeys[kd_vkey_of(rights)].compartment };
	kd_for_each(compartment, kd_sgt.compartments, kd_sgt.compartments_end - KD_VKEYS)
		if (compartment->rights == rights)
			return (struct kd_domain){ compartment - kd_sgt.compartments };
	return KD_CORE_DOMAIN;
}
