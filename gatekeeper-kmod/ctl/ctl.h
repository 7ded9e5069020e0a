/* SPDX-License-Identifier: MIT */
/* The parts of kofferdam-ctl. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdio.h>

#include "abi.h"

#define FORMAT 1
#define GATEKEEPER "kofferdam"
#define KPATCH "kofferdam_kpatch"
#define POLICY "kofferdam_policy"
#define COPY_PREFIX "kofferdam_copy_"
#define LIVEPATCHES "/sys/kernel/livepatch"
/* Holds a folder for each kernel release, with the installed bundle and its BOOT_OPTIONS file. */
#define INSTALLED "/usr/lib/kofferdam"
#define BOOT_OPTIONS "boot-options"
/* modprobe takes the first rule it finds; "zz" lets an administrator's ban on a module win. */
#define MODPROBE_RULES "/run/modprobe.d/zz-kofferdam.conf"
/* In a signed bundle: the certificate, and a signed non-module that tests the kernel's trust. */
#define SIGNER "signer.der"
#define SIGNED_PROBE "signed.probe"
#define NANOSECONDS 1000000000UL
#define DEFAULT_MILLISECONDS 30000
#define POLL_MICROSECONDS 20000
#define SEE_LOG "; dmesg has the kernel's reason"
#define STUCK_HOOKS \
	"as something has overwritten one of its ftrace hooks, or ftrace has shut down; unload whatever patches that code, and run revert again"
#define LOCKED "the state is locked, and stays as it is until a reboot"
#define TRUST_WEAKENS \
	"may read and patch all code, so a fault in it can undo execute-only code, gates, guards and seals"
#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
/* The name of an enum value from the gatekeeper, or "unknown". */
#define WORD(words, number) \
	((number) < ARRAY_SIZE(words) && (words)[number] ? (words)[number] : "unknown")
/* A char array from the gatekeeper, escaped, as a C string and as JSON. */
#define FIELD(field) printable(field, sizeof(field))
#define JSON_FIELD(field) json_printable(field, sizeof(field))
#define PRINTF(first) __attribute__((format(printf, first, first + 1)))

enum status {
	FINE,
	FAILED,
	UNUSABLE,
	UNSUPPORTED,
};

/* The levels of `status --require`. Each level includes the earlier ones. */
enum requirement {
	REQUIRE_NOTHING,
	REQUIRE_AUDIT,
	REQUIRE_ENFORCE,
	REQUIRE_COMPARTMENTS,
	REQUIRE_KEYS,
};

struct options {
	bool json, audit, profile, follow, gates_only, software, allow_removal;
	enum requirement requirement;
	unsigned int milliseconds;
	const char *output;
	char **operands;
};

struct bundle {
	char *folder;
	json_t *manifest;
	/* Apply the bundle without keys. */
	bool gates_only;
	/* Confine its modules by software checks, and not by PKS. */
	bool software;
	/* The bundle may remove or weaken checks and blocks that are in force. */
	bool allow_removal;
};

/* system.c. Strings are never freed; the program is short-lived. */
PRINTF(2) enum status fail(enum status status, const char *format, ...);
PRINTF(1) char *text(const char *format, ...);
PRINTF(1) bool exists(const char *format, ...);
PRINTF(1) const char *first_line(const char *format, ...);
char *printable(const char *bytes, size_t size);
json_t *json_printable(const char *bytes, size_t size);
PRINTF(2) void add_text(json_t *list, const char *format, ...);
bool has_text(const json_t *list, const char *wanted);
const char *joined(const json_t *list);
void print_names(const char *title, const json_t *names);
json_t *folders_of(const char *pattern);
unsigned long monotonic_nanoseconds(void);
unsigned long deadline_after(unsigned int milliseconds);
bool pause_before(unsigned long deadline);
void hold_signals(void);
char *with_underscores(const char *name);
char *build_id(const char *notes);
void print_json(json_t *document);
bool is_loaded(const char *module);
bool is_rewritten(const char *module);
int insert_module(const char *path, const char *parameters);
int remove_module(const char *module);

/* files.c */
int make_folders(const char *path);
int remove_all(const char *path);
FILE *begin_file(const char *path, unsigned int mode);
int finish_file(FILE *file, const char *path, int error);
int sync_folder_of(const char *path);
int write_file(const char *path, const char *content, unsigned int mode);
int copy_bytes(const char *from, FILE *to, unsigned long size);
int copy_file(const char *from, const char *to, unsigned int mode);

/* boot.c */
enum status forget_failed_boot(void);

/* monitor.c */
int open_monitor(void);
int ask_monitor(unsigned int command, void *data);
enum status no_answer(int error);
enum status read_state(struct kd_status *state);
json_t *modules_that_are(enum kd_presence presence);
json_t *origin_of(const json_t *summary, unsigned int line, const char *function);
const char *response_word(enum kd_response response);
json_t *summary_in_use(void);
json_t *rules_in_use(void);
json_t *trusted_in_use(void);
json_t *seals_in_use(void);

/* bundle.c. Functions that return a string return what is wrong, or NULL. */
const char *open_bundle(struct bundle *bundle);
const char *verify_file(const struct bundle *bundle, const char *name);
const char *verify_bundle(const struct bundle *bundle);
const char *string_at(const json_t *object, const char *key);
json_t *bundle_module(const struct bundle *bundle, const char *name);
json_t *bundle_policy(const struct bundle *bundle, const char *key);
bool is_isolated(const struct bundle *bundle, const char *name);
bool needs_keys(const struct bundle *bundle);
enum status insert(const struct bundle *bundle, const char *folder, const char *name,
		   const char *parameters);

/* check.c, neighbours.c */
enum status require_fit(struct bundle *bundle);
enum status require_fit_at_boot(struct bundle *bundle);
const char *other_kernel(const struct bundle *bundle);
const char *untrusted(const struct bundle *bundle);
const char *foreign_gatekeeper(const struct bundle *bundle);
json_t *outside_modules(const struct bundle *bundle);
json_t *neighbours_of(const struct bundle *bundle, json_t *notes);
void print_neighbours(const json_t *neighbours);

/* software.c */
bool uses_software(const struct kd_status *state);
bool is_copy(const char *module);
const char *lacks_copies(const struct bundle *bundle);
bool has_software_checks(const struct kd_status *state, const struct kd_module *module);
json_t *checked_compartments(const struct kd_status *state);
enum status insert_copies(const struct bundle *bundle, json_t *inserted);
const char *gatekeeper_folder(const struct bundle *bundle);
json_t *loaded_copies(void);
void remove_copies(const json_t *names);

/* removals.c */
json_t *removals_by_apply(const struct bundle *bundle);
json_t *removals_by_install(const struct bundle *bundle, const char *folder);
const char *forbidden_removals(const json_t *removals);
void print_removals(const char *title, const json_t *removals);

/* in_force.c */
json_t *enforced_by(const struct kd_status *state);
const char *in_force(const struct kd_status *state);
const char *unmet(const struct kd_status *state, enum requirement wanted);

/* iommu.c */
const char *iommu_state(void);
void add_iommu_note(json_t *notes);

/* kpatch.c */
bool kpatch_is(const char *attribute);
const char *livepatch_in_transition(void);
const char *blocking_task(void);
enum status insert_kpatch(const struct bundle *bundle, unsigned int milliseconds);
enum status remove_kpatch(unsigned int milliseconds);

/* claims.c, status_text.c */
bool uses_keys(const struct kd_status *state);
json_t *problems_of(const struct kd_status *state, const struct kd_tables *tables,
		    const struct kd_creds *creds);
json_t *notes_of(const struct kd_status *state);
json_t *invariants_of(const struct kd_status *state, bool seals_creds);
json_t *lacks_of(const struct kd_status *state, const struct kd_module *module);
const char *rule_title(const json_t *rule);
const char *rule_line(const json_t *rule);
void print_rules(const json_t *rules);
void print_status(const json_t *report);

/* views.c */
json_t *programs_in_use(void);
json_t *views_of(const struct kd_status *state);
void print_profile(int monitor);

/* event_lines.c */
void print_event(const struct kd_event *event, bool json);
void print_dropped(unsigned long count, const struct kd_event *next, bool json);
void print_observations(int monitor, json_t *printed, bool last);
unsigned long count_observations(int monitor);

enum status command_check(const struct options *options);
enum status command_apply(const struct options *options);
enum status command_revert(const struct options *options);
enum status command_release(const struct options *options);
enum status command_lock(const struct options *options);
enum status command_load(const struct options *options);
enum status command_status(const struct options *options);
enum status command_events(const struct options *options);
enum status command_install(const struct options *options);
enum status command_uninstall(const struct options *options);
enum status command_boot(const struct options *options);
enum status command_collect(const struct options *options);
