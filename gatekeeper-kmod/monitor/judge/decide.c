// SPDX-License-Identifier: GPL-2.0
/* The rules by which an access is allowed or refused; see decide.h. */
#include "judge/decide.h"

#define GIVEN(fact) (facts.holding >> KD_FACT_##fact & 1)

/* If the fact is not known yet, this returns from the function that uses it, to ask for it. */
#define FACT(fact)                                          \
	({                                                  \
		if (!(facts.known >> KD_FACT_##fact & 1)) { \
			*missing = KD_FACT_##fact;          \
			return KD_UNDECIDED;                \
		}                                           \
		GIVEN(fact);                                \
	})

static enum kd_verdict decide_code(struct kd_facts facts, enum kd_fact *missing)
{
	if (!GIVEN(TRACE_IS_TRUSTED))
		return KD_REFUSE;
	if ((!GIVEN(IS_WRITE) && FACT(BY_READER)) || FACT(BY_TRUSTED_MODULE))
		return KD_ALLOW;
	/* Assembly often keeps its constants in its code. */
	if (GIVEN(IS_WRITE) || (FACT(REFUSES_DOUBTFUL) && !FACT(OWN_CODE)))
		return KD_REFUSE;
	return FACT(OVERRUN) ? KD_ALLOW : KD_ALLOW_DOUBTFUL;
}

/* No grant covers a page table. A compartment has the kernel write it, or sets one entry. */
static enum kd_verdict decide_page_table(struct kd_facts facts, enum kd_fact *missing)
{
	if (!GIVEN(IN_COMPARTMENT))
		return KD_ALLOW;
	if (!GIVEN(IS_STRICT) && FACT(BORROWED))
		return KD_ALLOW_AS_CORE;
	if ((FACT(DIVERTED) && !FACT(DIVERTED_LEAF)) ||
	    (GIVEN(TRACE_IS_TRUSTED) && FACT(KERNELS_OWN_WRITE)))
		return KD_ALLOW;
	return FACT(SETS_OWN_ENTRY) && !FACT(REFUSES_DOUBTFUL) ? KD_ALLOW_DOUBTFUL : KD_REFUSE;
}

static enum kd_verdict decide_data(struct kd_facts facts, enum kd_fact *missing)
{
	if (!GIVEN(IS_STRICT) && FACT(BORROWED))
		return KD_ALLOW_AS_CORE;
	if (FACT(DIVERTED) || (!FACT(BORROWED) && FACT(SHARED_BY_OWNER)) || FACT(GRANTED) ||
	    (GIVEN(TRACE_IS_TRUSTED) && FACT(KERNELS_OWN_WRITE)))
		return KD_ALLOW;
	/* A write to a handed-over object is certain enough to allow, whatever the policy. */
	if (GIVEN(IS_STRICT) || (FACT(CLOSED) && !FACT(MAY_BE_OTHERS)) || FACT(REFUSES_DOUBTFUL))
		return FACT(HANDED_OVER) ? KD_ALLOW : KD_REFUSE;
	return KD_ALLOW_DOUBTFUL;
}

enum kd_verdict kd_decide(struct kd_facts facts, enum kd_fact *missing)
{
	if (facts.target == KD_TARGET_DATA)
		return decide_data(facts, missing);
	if (facts.target == KD_TARGET_CODE)
		return decide_code(facts, missing);
	return facts.target == KD_TARGET_PAGE_TABLE ? decide_page_table(facts, missing) : KD_REFUSE;
}
