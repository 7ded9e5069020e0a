// SPDX-License-Identifier: MIT
/* Atomic file writes. Functions that return int give 0 or an errno value. */
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ctl.h"

#define OPEN_FOLDERS 16

int make_folders(const char *path)
{
	int error = exists("%s", path) ? 0 : make_folders(dirname(text("%s", path)));

	return error ?: mkdir(path, 0755) && errno != EEXIST ? errno : 0;
}

static int remove_one(const char *path, const struct stat *status __attribute__((unused)),
		      int kind __attribute__((unused)), struct FTW *place __attribute__((unused)))
{
	return remove(path);
}

/* Like rm -rf: the path need not exist, and symlinks are not followed. */
int remove_all(const char *path)
{
	return nftw(path, remove_one, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS | FTW_MOUNT) &&
			       errno != ENOENT
		       ? errno
		       : 0;
}

/* Opens PATH.new, creating its folder if needed. Returns NULL and sets errno on failure. */
FILE *begin_file(const char *path, unsigned int mode)
{
	const char *temporary = text("%s.new", path);
	int file;

	if ((errno = make_folders(dirname(text("%s", path)))))
		return NULL;
	unlink(temporary);
	file = open(temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
	return file < 0 || fchmod(file, mode) ? NULL : fdopen(file, "w");
}

int sync_folder_of(const char *path)
{
	int folder = open(dirname(text("%s", path)), O_RDONLY | O_CLOEXEC);
	int error = folder < 0 || (fsync(folder) && errno != EINVAL) ? errno : 0;

	close(folder);
	return error;
}

/* Renames PATH.new to `path`. If `error` is set or writing fails, `path` is left unchanged. */
int finish_file(FILE *file, const char *path, int error)
{
	const char *temporary = text("%s.new", path);

	if (!error && (fflush(file) || ferror(file) || fsync(fileno(file))))
		error = errno ?: EIO;
	if ((fclose(file) || (!error && rename(temporary, path))) && !error)
		error = errno;
	if (error)
		unlink(temporary);
	return error ?: sync_folder_of(path);
}

int write_file(const char *path, const char *content, unsigned int mode)
{
	FILE *file = begin_file(path, mode);

	return file ? finish_file(file, path, fputs(content, file) < 0 ? errno : 0) : errno;
}

/* Copies exactly `size` bytes; a shorter source is an error. */
int copy_bytes(const char *from, FILE *to, unsigned long size)
{
	FILE *file = fopen(from, "re");
	int error = file ? 0 : errno;
	char block[1 << 16];

	for (size_t part; !error && size; size -= part) {
		errno = 0;
		part = fread(block, 1, size < sizeof(block) ? size : sizeof(block), file);
		if (!part || fwrite(block, 1, part, to) != part)
			error = errno ?: EIO;
	}
	if (file)
		fclose(file);
	return error;
}

int copy_file(const char *from, const char *to, unsigned int mode)
{
	struct stat status;
	FILE *file = stat(from, &status) ? NULL : begin_file(to, mode);

	return file ? finish_file(file, to, copy_bytes(from, file, status.st_size)) : errno;
}
