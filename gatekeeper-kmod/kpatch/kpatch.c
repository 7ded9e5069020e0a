// SPDX-License-Identifier: GPL-2.0
/*
 * The runtime kpatch: a livepatch that opens the code key around the kernel functions that must
 * read code, and opens sealed page tables around one that sets many entries. Without the kpatch
 * those functions still work, at the cost of two traps for each access.
 */
#include "kernel.h"
#include "pks/rights.h"

union klp_func {
	BYTES(SIZE__klp_func);
	MEMBER(klp_func, old_name, const char *);
	MEMBER(klp_func, new_func, void *);
};

union klp_object {
	BYTES(SIZE__klp_object);
	MEMBER(klp_object, funcs, union klp_func *);
};

union klp_patch {
	BYTES(SIZE__klp_patch);
	MEMBER(klp_patch, mod, union module *);
	MEMBER(klp_patch, objs, union klp_object *);
	MEMBER(klp_patch, replace, bool);
};

extern union mutex klp_mutex;
int klp_enable_patch(union klp_patch *patch);
void *klp_find_ops(void *function);

asm(".section .modinfo, \"a\"\n"
    ".asciz \"description=Lets the kernel read its own code under Kofferdam\"\n"
    ".asciz \"depends=kofferdam\"\n"
    ".asciz \"livepatch=Y\"\n"
    ".text");

static union klp_patch patch __core_writes;

/* The original is entered past its ftrace site, or the call would come back here. */
#define WRAP(name, body, open)                                                  \
	long body_##name(long, long, long, long, long, long);                   \
	asm(".set body_" #name ", " #body);                                     \
	static long wrap_##name(long a, long b, long c, long d, long e, long f) \
	{                                                                       \
		u32 previous = open();                                          \
		long result = body_##name(a, b, c, d, e, f);                    \
		kofferdam_close(previous);                                      \
		return result;                                                  \
	}
#define WRAP_READER(name, body) WRAP(name, body, kofferdam_open_code)
#define WRAP_BATCH(name, body) WRAP(name, body, kofferdam_open_sealed)
KD_WRAPPED_READERS(WRAP_READER)
KD_WRAPPED_BATCH(WRAP_BATCH)

#define DEFINE_BODY(name, body) asm(".set body_" #name ", " #body);
KD_WRAPPED_ENABLE_PATCH(DEFINE_BODY)
int body_klp_enable_patch(union klp_patch *other);

/* A cumulative patch replaces this one without calling its callbacks, so watch for one. */
static int wrap_klp_enable_patch(union klp_patch *other)
{
	int error = body_klp_enable_patch(other);

	if (!error && other->replace)
		kofferdam_kpatch_changed(KD_KPATCH_REPLACED);
	return error;
}

#define DECLARE(name, body) extern char function_##name[] asm(#name);
KD_WRAPPED_READERS(DECLARE)
KD_WRAPPED_BATCH(DECLARE)
KD_WRAPPED_ENABLE_PATCH(DECLARE)

#define WRAPPER(name, body) { #name, function_##name, wrap_##name },
static const struct wrapper {
	const char *name;
	void *original, *replacement;
} wrappers[] = { KD_WRAPPED_READERS(WRAPPER) KD_WRAPPED_BATCH(WRAPPER)
			 KD_WRAPPED_ENABLE_PATCH(WRAPPER) };

/* Livepatch expects both arrays to end with an empty entry. */
static union klp_func funcs[ARRAY_SIZE(wrappers) + 1] __core_writes;
static union klp_object objects[2] __core_writes;

static void post_patch(union klp_object *object __unused)
{
	kofferdam_kpatch_changed(KD_KPATCH_ENABLED);
}

static void post_unpatch(union klp_object *object __unused)
{
	kofferdam_kpatch_changed(KD_KPATCH_ABSENT);
}

int init_module(void)
{
	union klp_func *func = funcs;

	/* Skip functions that are patched already: a wrapper calls stock code, undoing the fix. */
	mutex_lock(&klp_mutex);
	kd_for_each(wrapper, wrappers, wrappers + ARRAY_SIZE(wrappers)) {
		if (klp_find_ops(wrapper->original))
			continue;
		func->old_name = wrapper->name;
		func->new_func = wrapper->replacement;
		func++;
	}
	mutex_unlock(&klp_mutex);

	objects->funcs = funcs;
	*(void **)(objects->bytes + OFFSET__klp_object__callbacks__post_patch) = post_patch;
	*(void **)(objects->bytes + OFFSET__klp_object__callbacks__post_unpatch) = post_unpatch;
	patch.mod = &__this_module;
	patch.objs = objects;
	return klp_enable_patch(&patch);
}

void cleanup_module(void)
{
}
