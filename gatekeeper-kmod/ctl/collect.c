// SPDX-License-Identifier: MIT
/* Gather the running kernel's image and modules into a tar archive, for retrofit --from. */
#include <errno.h>
#include <ftw.h>
#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/utsname.h>

#include "ctl.h"

#define BLOCK 512
#define OPEN_FOLDERS 16

struct tar_header {
	char name[100], mode[8], owner[8], group[8], size[12], time[12], checksum[8], kind;
	char link[100], magic[8], rest[247];
};

/* nftw() passes no context. */
static struct {
	FILE *file;
	const char *failed;
	unsigned int modules;
} archive;

static void pad(unsigned long size)
{
	while (size++ % BLOCK)
		fputc(0, archive.file);
}

static void add_header(const char *name, char kind, unsigned long size)
{
	struct tar_header header = { .mode = "0000644",
				     .owner = "0",
				     .group = "0",
				     .time = "0",
				     .kind = kind,
				     .magic = "ustar  " };
	unsigned int sum = 0;

	/* GNU tar stores a long name as the content of an extra entry before the file's. */
	if (strlen(name) >= sizeof(header.name)) {
		add_header("././@LongLink", 'L', strlen(name) + 1);
		fwrite(name, 1, strlen(name) + 1, archive.file);
		pad(strlen(name) + 1);
	}
	memcpy(header.name, name, strnlen(name, sizeof(header.name) - 1));
	memset(header.checksum, ' ', sizeof(header.checksum));
	snprintf(header.size, sizeof(header.size), "%011lo", size & 077777777777);
	for (size_t i = 0; i < sizeof(header); i++)
		sum += ((unsigned char *)&header)[i];
	snprintf(header.checksum, sizeof(header.checksum), "%06o", sum & 0777777);
	fwrite(&header, sizeof(header), 1, archive.file);
}

/* Follows symlinks, which may point into another release. Skips all but regular files. */
static int add_file(const char *path)
{
	struct stat status;
	int error;

	if (stat(path, &status) || !S_ISREG(status.st_mode))
		return 0;
	add_header(path + 1, '0', status.st_size);
	if ((error = copy_bytes(path, archive.file, status.st_size)))
		archive.failed = text("%s", path);
	pad(status.st_size);
	return error;
}

static int add_from_tree(const char *path, const struct stat *status __attribute__((unused)),
			 int kind, struct FTW *position)
{
	const char *name = path + position->base;
	bool is_module = strstr(name, ".ko");

	if (kind == FTW_D && position->level == 1 &&
	    (!strcmp(name, "build") || !strcmp(name, "source")))
		return FTW_SKIP_SUBTREE;
	if (kind == FTW_DNR)
		archive.failed = text("%s", path);
	archive.modules += is_module;
	if (is_module || !strncmp(name, "modules.", strlen("modules.")))
		errno = add_file(path);
	return archive.failed ? FTW_STOP : FTW_CONTINUE;
}

/* Archives what the patterns match, with `release` for their %s. Returns the number of matches. */
static size_t add_matches(const char *const *patterns, const char *release, bool only_first)
{
	size_t count = 0;

	for (; *patterns && !archive.failed && !(only_first && count); patterns++) {
		glob_t found;

		if (glob(text(*patterns, release), GLOB_BRACE, NULL, &found))
			continue;
		for (size_t i = 0; i < found.gl_pathc && !archive.failed; i++, count++)
			errno = add_file(found.gl_pathv[i]);
	}
	return count;
}

/* Adds a list of the loaded modules, in lsmod's format, for retrofit --isolate @FILE. */
static void add_loaded_modules(void)
{
	json_t *names = folders_of("/sys/module/*/initstate"), *name;
	const char *listing = "Module Size Used by\n";
	size_t i;

	json_array_foreach(names, i, name)
		listing = text("%s%s\n", listing, json_string_value(name));
	add_header("lsmod", '0', strlen(listing));
	fputs(listing, archive.file);
	pad(strlen(listing));
}

/* Returns what is missing, or NULL. */
static const char *gather(const char *release)
{
	static const char *const images[] = { "/boot/vmlinuz-%s", "/lib/modules/%s/vmlinuz*",
					      "/{boot,boot/efi,efi}/EFI/Linux/*%s*.efi", NULL };
	static const char *const others[] = {
		"/boot/System.map-%s", "/lib/modules/%s/System.map",
		"/{etc,run,usr/local/lib,usr/lib,lib}/depmod.d/*.conf", NULL
	};

	if (!add_matches(images, release, true))
		return text(
			"the image of %s is not in /boot or /lib/modules; mount /boot, or give retrofit the kernel's package",
			release);
	add_matches(others, release, false);
	if (!archive.failed)
		nftw(text("/lib/modules/%s/", release), add_from_tree, OPEN_FOLDERS,
		     FTW_PHYS | FTW_ACTIONRETVAL);
	if (archive.failed)
		return text("%s: %s", archive.failed, strerror(errno));
	if (!archive.modules)
		return text("/lib/modules/%s has no modules; give retrofit the kernel's package",
			    release);
	add_loaded_modules();
	for (int i = 0; i < 2 * BLOCK; i++)
		fputc(0, archive.file);
	return NULL;
}

enum status command_collect(const struct options *options)
{
	const char *path = options->output, *problem;
	struct utsname system;
	struct stat status;
	int error;

	if (!stat(path, &status) && !S_ISREG(status.st_mode))
		return fail(UNUSABLE, "%s is not a plain file; choose another -o", path);
	/* Mode 0600, since the kernel image may be readable only by root. */
	if (!(archive.file = begin_file(path, 0600)))
		return fail(UNUSABLE, "%s: %s", path, strerror(errno));
	uname(&system);
	problem = gather(system.release);
	error = finish_file(archive.file, path, problem ? ECANCELED : 0);
	if (problem || error)
		return fail(UNUSABLE, "%s", problem ?: text("%s: %s", path, strerror(error)));
	printf("Wrote %s, with %u modules. On the workstation, give it to kofferdam retrofit --from.\n",
	       printable(path, strlen(path)), archive.modules);
	return FINE;
}
