// SPDX-License-Identifier: MIT
/* Open and verify the bundle whose folder holds this program, and load its modules. */
#include <errno.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>

#include <sha2.h>

#include "ctl.h"

#define COPY_AGAIN "; copy the whole bundle again"

const char *string_at(const json_t *object, const char *key)
{
	return json_string_value(json_object_get(object, key)) ?: "";
}

json_t *bundle_module(const struct bundle *bundle, const char *name)
{
	return json_object_get(json_object_get(bundle->manifest, "modules"), name);
}

json_t *bundle_policy(const struct bundle *bundle, const char *key)
{
	return json_object_get(json_object_get(bundle->manifest, "policy"), key);
}

bool is_isolated(const struct bundle *bundle, const char *name)
{
	return json_is_true(json_object_get(bundle_module(bundle, name), "isolated"));
}

bool needs_keys(const struct bundle *bundle)
{
	const char *name;
	json_t *module;

	json_object_foreach(json_object_get(bundle->manifest, "modules"), name, module)
		if (is_isolated(bundle, name))
			return true;
	return json_is_true(bundle_policy(bundle, "seals")) ||
	       json_array_size(bundle_policy(bundle, "built_in"));
}

const char *open_bundle(struct bundle *bundle)
{
	char *program = realpath("/proc/self/exe", NULL);
	json_error_t error;
	json_t *module, *function;
	const char *name;
	int format;
	size_t i;

	if (!program)
		return text("cannot find the bundle: %s", strerror(errno));
	bundle->folder = dirname(program);
	bundle->manifest = json_load_file(text("%s/manifest.json", bundle->folder), 0, &error);
	if (!bundle->manifest ||
	    json_unpack_ex(bundle->manifest, &error, 0, "{s:i}", "format", &format))
		return text("manifest.json is damaged (%s)" COPY_AGAIN, error.text);
	if (format != FORMAT)
		return text("manifest.json has format %d, and this program reads %d" COPY_AGAIN,
			    format, FORMAT);
	if (json_unpack_ex(bundle->manifest, &error, JSON_VALIDATE_ONLY,
			   "{s:{s:s,s:s},s:s,s:{},s:{},s:{s:s,s:[],s:[],s:{s:[]}}}", "kernel",
			   "release", "build_id", "gatekeeper", "modules", "files", "policy",
			   "identity", "functions", "trusted", "summary", "rules"))
		return text("manifest.json is damaged (%s)" COPY_AGAIN, error.text);
	json_object_foreach(json_object_get(bundle->manifest, "modules"), name, module)
		if (json_unpack_ex(module, &error, JSON_VALIDATE_ONLY, "{s:b,s:s,s:[]}", "isolated",
				   "build_id", "depends"))
			return text("manifest.json is damaged (%s: %s)" COPY_AGAIN, name,
				    error.text);
	json_array_foreach(bundle_policy(bundle, "functions"), i, function)
		if (json_unpack_ex(function, &error, JSON_VALIDATE_ONLY, "{s:s,s:s,s:s}", "module",
				   "function", "build_id"))
			return text("manifest.json is damaged (policy: %s)" COPY_AGAIN, error.text);
	return NULL;
}

const char *verify_file(const struct bundle *bundle, const char *name)
{
	const char *expected = string_at(json_object_get(bundle->manifest, "files"), name);
	char found[SHA256_DIGEST_STRING_LENGTH];

	if (!SHA256File(text("%s/%s", bundle->folder, name), found))
		return text("%s: %s" COPY_AGAIN, name, strerror(errno));
	if (strcmp(found, expected))
		return text("%s is damaged: its hash is not the manifest's" COPY_AGAIN, name);
	return NULL;
}

const char *verify_bundle(const struct bundle *bundle)
{
	static const char *const needed[] = { GATEKEEPER ".ko", POLICY ".ko" };
	json_t *files = json_object_get(bundle->manifest, "files"), *value;
	const char *name, *problem;

	for (size_t i = 0; i < ARRAY_SIZE(needed); i++)
		if (!json_object_get(files, needed[i]))
			return text("manifest.json is damaged (it omits %s)" COPY_AGAIN, needed[i]);
	if (exists("%s/" KPATCH ".ko", bundle->folder) && !json_object_get(files, KPATCH ".ko"))
		return "manifest.json is damaged (it omits " KPATCH ".ko)" COPY_AGAIN;
	json_object_foreach(json_object_get(bundle->manifest, "modules"), name, value)
		if (!json_object_get(files, text("modules/%s.ko", name)))
			return text("manifest.json is damaged (it omits %s.ko)" COPY_AGAIN, name);
	json_object_foreach(files, name, value)
		if ((problem = verify_file(bundle, name)))
			return problem;
	return NULL;
}

enum status insert(const struct bundle *bundle, const char *folder, const char *name,
		   const char *parameters)
{
	int error = insert_module(text("%s/%s/%s.ko", bundle->folder, folder, name), parameters);

	if (error == EKEYREJECTED)
		return fail(UNSUPPORTED, "%s did not load: %s", name, untrusted(bundle));
	/* Another process may have loaded the module, but its init can return EEXIST too. */
	if (error && !(error == EEXIST && is_loaded(name)))
		return fail(FAILED, "%s did not load: %s" SEE_LOG, name, strerror(error));
	return FINE;
}
