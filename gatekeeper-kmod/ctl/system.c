// SPDX-License-Identifier: MIT
/* Messages, small files in /proc and /sys, time, and modules. */
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <libgen.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "ctl.h"

#define FORMATTED(format)                                      \
	({                                                     \
		va_list arguments;                             \
		char *result;                                  \
		va_start(arguments, format);                   \
		if (vasprintf(&result, format, arguments) < 0) \
			abort();                               \
		va_end(arguments);                             \
		result;                                        \
	})

char *text(const char *format, ...)
{
	return FORMATTED(format);
}

enum status fail(enum status status, const char *format, ...)
{
	char *message = FORMATTED(format);

	fprintf(stderr, "kofferdam-ctl: %s\n", printable(message, strlen(message)));
	return status;
}

bool exists(const char *format, ...)
{
	return !access(FORMATTED(format), F_OK);
}

/* A file's first line, without the newline; empty if the file cannot be read. */
const char *first_line(const char *format, ...)
{
	FILE *file = fopen(FORMATTED(format), "re");
	char *line = NULL;
	size_t size = 0;
	bool got = file && getline(&line, &size, file) > 0;

	if (file)
		fclose(file);
	if (!got)
		return "";
	line[strcspn(line, "\n")] = 0;
	return line;
}

/* Escapes unprintable bytes, so that no task or symbol name can drive a terminal or break JSON. */
char *printable(const char *bytes, size_t size)
{
	char *result = calloc(size + 1, sizeof("\\xff"));
	char *end = result;

	if (!result)
		abort();
	for (size_t i = 0; i < size && bytes[i]; i++) {
		unsigned char byte = bytes[i];

		end += sprintf(end, byte >= ' ' && byte <= '~' ? "%c" : "\\x%02x", byte);
	}
	return result;
}

json_t *json_printable(const char *bytes, size_t size)
{
	char *clean = printable(bytes, size);
	json_t *string = json_string(clean);

	free(clean);
	return string;
}

void add_text(json_t *list, const char *format, ...)
{
	char *sentence = FORMATTED(format);

	json_array_append_new(list, json_printable(sentence, strlen(sentence)));
}

bool has_text(const json_t *list, const char *wanted)
{
	json_t *item;
	size_t i;

	json_array_foreach(list, i, item)
		if (!strcmp(json_string_value(item) ?: "", wanted))
			return true;
	return false;
}

const char *joined(const json_t *list)
{
	const char *all = "";
	json_t *item;
	size_t i;

	json_array_foreach(list, i, item)
		all = text("%s%s%s", all, i ? ", " : "", json_string_value(item));
	return all;
}

void print_names(const char *title, const json_t *names)
{
	if (json_array_size(names))
		printf("%s: %s\n", title, joined(names));
}

/* The names of the folders that hold the files that match a pattern. */
json_t *folders_of(const char *pattern)
{
	json_t *names = json_array();
	glob_t found;

	if (!glob(pattern, 0, NULL, &found))
		for (size_t i = 0; i < found.gl_pathc; i++) {
			const char *name = basename(dirname(found.gl_pathv[i]));

			json_array_append_new(names, json_printable(name, strlen(name)));
		}
	return names;
}

unsigned long monotonic_nanoseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * NANOSECONDS + now.tv_nsec;
}

unsigned long deadline_after(unsigned int milliseconds)
{
	return monotonic_nanoseconds() + milliseconds * (NANOSECONDS / 1000);
}

/* Sleep between two tries. False if there is no time for another. */
bool pause_before(unsigned long deadline)
{
	if (monotonic_nanoseconds() >= deadline)
		return false;
	usleep(POLL_MICROSECONDS);
	return true;
}

/* Block signals, so that a change that has begun is either finished or undone. */
void hold_signals(void)
{
	sigset_t all;

	sigfillset(&all);
	sigprocmask(SIG_BLOCK, &all, NULL);
}

char *with_underscores(const char *name)
{
	char *copy = text("%s", name);

	for (char *dash = copy; (dash = strchr(dash, '-'));)
		*dash = '_';
	return copy;
}

/* The GNU build ID in a file of ELF notes, in hex; empty if there is none. */
char *build_id(const char *notes)
{
	FILE *file = fopen(notes, "re");
	unsigned char body[512];
	char *hex = "";
	Elf64_Nhdr note;

	while (file && !*hex && fread(&note, sizeof(note), 1, file) == 1) {
		size_t owner = (note.n_namesz + 3UL) & ~3UL, value = (note.n_descsz + 3UL) & ~3UL;

		if (owner + value > sizeof(body) ||
		    fread(body, 1, owner + value, file) != owner + value)
			break;
		if (note.n_type == NT_GNU_BUILD_ID && owner == 4 && !memcmp(body, "GNU", 4))
			for (size_t i = 0; i < note.n_descsz; i++)
				hex = text("%s%02x", hex, body[owner + i]);
	}
	if (file)
		fclose(file);
	return hex;
}

void print_json(json_t *document)
{
	json_dumpf(document, stdout, 0);
	putchar('\n');
	fflush(stdout);
}

/* Built-in code has a folder in /sys/module too, but no initstate. */
bool is_loaded(const char *module)
{
	return exists("/sys/module/%s/initstate", module);
}

bool is_rewritten(const char *module)
{
	return exists("/sys/module/" GATEKEEPER "/holders/%s", module);
}

/* insert_module() and remove_module() return 0 or an errno value. */
int insert_module(const char *path, const char *parameters)
{
	int file = open(path, O_RDONLY | O_CLOEXEC);
	int error = file < 0 || syscall(SYS_finit_module, file, parameters, 0) ? errno : 0;

	if (file >= 0)
		close(file);
	return error;
}

int remove_module(const char *module)
{
	return syscall(SYS_delete_module, module, O_NONBLOCK) ? errno : 0;
}
