// SPDX-License-Identifier: MIT
/* Messages, small files in /proc and /sys, modules, and the way to the gatekeeper. */
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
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

/* Empty if the file cannot be read. */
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

/* Tasks and symbols can have any name, and none may drive a terminal or break a JSON line. */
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

/* Built-in code has a folder too, but no state. */
bool is_loaded(const char *module)
{
	return exists("/sys/module/%s/initstate", module);
}

bool is_rewritten(const char *module)
{
	return exists("/sys/module/" GATEKEEPER "/holders/%s", module);
}

/* These three return 0 or an errno value. */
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

int ask_monitor(unsigned int command, void *data)
{
	int file = open("/proc/" KD_PROC_NAME, O_RDONLY | O_CLOEXEC);
	int error = file < 0 || ioctl(file, command, data) ? errno : 0;

	if (file >= 0)
		close(file);
	return error;
}
