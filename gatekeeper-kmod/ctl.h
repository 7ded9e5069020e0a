/* SPDX-License-Identifier: MIT */
/* The parts of kofferdam-ctl. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "abi.h"

#define FORMAT 1
#define GATEKEEPER "kofferdam"
#define KPATCH "kofferdam_kpatch"
#define LIVEPATCHES "/sys/kernel/livepatch"
#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define PRINTF(first) __attribute__((format(printf, first, first + 1)))

enum status {
	FINE,
	FAILED,
	UNUSABLE,
	UNSUPPORTED,
};

struct options {
	bool json, audit, follow;
	char **operands;
};

struct bundle {
	char *folder;
	json_t *manifest;
};

/* ctl_system.c. Strings are never freed; the program is short-lived. */
PRINTF(2) enum status fail(enum status status, const char *format, ...);
PRINTF(1) char *text(const char *format, ...);
PRINTF(1) bool exists(const char *format, ...);
PRINTF(1) const char *first_line(const char *format, ...);
char *printable(const char *bytes, size_t size);
char *build_id(const char *notes);
void print_json(json_t *document);
bool is_loaded(const char *module);
bool is_rewritten(const char *module);
int insert_module(const char *path, const char *parameters);
int remove_module(const char *module);
int ask_monitor(unsigned int command, void *data);

/* ctl_bundle.c. Functions that return a string return what is wrong, or NULL. */
const char *open_bundle(struct bundle *bundle);
const char *verify_file(const struct bundle *bundle, const char *name);
const char *verify_bundle(const struct bundle *bundle);
const char *string_at(const json_t *object, const char *key);
json_t *bundle_module(const struct bundle *bundle, const char *name);

/* ctl_check.c */
enum status require_fit(struct bundle *bundle);
const char *foreign_gatekeeper(const struct bundle *bundle);
enum status command_check(const struct options *options);

/* ctl_apply.c */
enum status command_apply(const struct options *options);
enum status command_load(const struct options *options);
enum status command_revert(const struct options *options);

/* ctl_status.c, ctl_events.c */
enum status command_status(const struct options *options);
enum status command_events(const struct options *options);
