// SPDX-License-Identifier: MIT
/* kofferdam-ctl: the command line. */
#include <fcntl.h>
#include <getopt.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "ctl.h"

#define LONGEST_SECONDS 3600

enum {
	JSON = 1 << 0,
	AUDIT = 1 << 1,
	PROFILE = 1 << 2,
	FOLLOW = 1 << 3,
	GATES_ONLY = 1 << 4,
	ALLOW_REMOVAL = 1 << 5,
	REQUIRE = 1 << 6,
	TIMEOUT = 1 << 7,
	OUTPUT = 1 << 8,
	SOFTWARE = 1 << 9,
};

static const struct option long_options[] = {
	{ "json", no_argument, NULL, JSON },
	{ "audit", no_argument, NULL, AUDIT },
	{ "profile", no_argument, NULL, PROFILE },
	{ "follow", no_argument, NULL, FOLLOW },
	{ "gates-only", no_argument, NULL, GATES_ONLY },
	{ "software", no_argument, NULL, SOFTWARE },
	{ "allow-removal", no_argument, NULL, ALLOW_REMOVAL },
	{ "require", required_argument, NULL, REQUIRE },
	{ "timeout", required_argument, NULL, TIMEOUT },
	{},
};

static const struct command {
	const char *name, *usage, *help;
	enum status (*run)(const struct options *options);
	bool changes_kernel;
	int most_operands, options;
} commands[] = {
	{ "check", "[--json] [--gates-only | --software] [--allow-removal]",
	  "would apply work here? Changes nothing", command_check, false, 0,
	  JSON | GATES_ONLY | SOFTWARE | ALLOW_REMOVAL },
	{ "apply",
	  "[--audit] [--profile] [--gates-only | --software] [--allow-removal] [--timeout S]",
	  "check, then switch protection on; attaches to loaded modules", command_apply, true, 0,
	  AUDIT | PROFILE | GATES_ONLY | SOFTWARE | ALLOW_REMOVAL | TIMEOUT },
	{ "load", "NAME [PARAM=VALUE...]", "load a module of the bundle, and what it depends on",
	  command_load, true, INT_MAX, 0 },
	{ "status", "[--json] [--require audit|enforce|compartments|keys]",
	  "what is in force; compartments; rules; counters", command_status, false, 0,
	  JSON | REQUIRE },
	{ "events", "[--json] [--follow]", "violations and doubtful accesses, one a line",
	  command_events, false, 0, JSON | FOLLOW },
	{ "release", "COMPARTMENT", "end a quarantine", command_release, true, 1, 0 },
	{ "revert", "[--timeout S]", "back to stock behaviour, without a reboot", command_revert,
	  true, 0, TIMEOUT },
	{ "lock", "", "no apply, release or revert until reboot", command_lock, true, 0, 0 },
	{ "install", "[--audit] [--gates-only | --software] [--allow-removal]",
	  "apply this bundle at each boot of its kernel", command_install, true, 0,
	  AUDIT | GATES_ONLY | SOFTWARE | ALLOW_REMOVAL },
	{ "uninstall", "", "apply no bundle at boot", command_uninstall, true, 0, 0 },
	{ "boot", "early|late|done", "what an installed bundle's hooks and units run", command_boot,
	  true, 1, 0 },
	{ "collect", "-o ARCHIVE", "gather this machine's kernel and modules; needs no bundle",
	  command_collect, false, 0, OUTPUT },
};

static enum status usage(FILE *stream, enum status status)
{
	fprintf(stream, "Usage:\n");
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
		fprintf(stream, "  kofferdam-ctl %s%s%s\n      %s\n", commands[i].name,
			*commands[i].usage ? " " : "", commands[i].usage, commands[i].help);
	return status;
}

static bool is_help(const char *word)
{
	return !strcmp(word, "--help") || !strcmp(word, "-h");
}

/*
 * Serialize runs of kofferdam-ctl. The locked file is root-only, so no user can block a revert, and
 * always exists, so nothing is written. Without the lock the gatekeeper still orders the changes.
 */
static void wait_for_turn(void)
{
	int file = open("/proc/vmallocinfo", O_RDONLY | O_CLOEXEC);

	if (file >= 0 && flock(file, LOCK_EX | LOCK_NB)) {
		fail(FINE, "waiting for another kofferdam-ctl to finish");
		flock(file, LOCK_EX);
	}
}

static enum status misused(const struct command *command, const char *problem)
{
	return fail(UNUSABLE, "%s; usage: kofferdam-ctl %s %s", problem, command->name,
		    command->usage);
}

/* Returns milliseconds, or 0 if `word` is not a valid time-out. */
static unsigned int parse_seconds(const char *word)
{
	char *end;
	double seconds = strtod(word ?: "", &end);

	return !*end && seconds > 0 && seconds <= LONGEST_SECONDS ? seconds * 1000 : 0;
}

static enum requirement parse_requirement(const char *word)
{
	static const char *const words[] = { "", "audit", "enforce", "compartments", "keys" };
	enum requirement found = REQUIRE_KEYS;

	while (found && strcmp(words[found], word ?: ""))
		found--;
	return found;
}

/*
 * Returns the next option, or 0 if it is unknown or abbreviated. Abbreviations are refused so that
 * a new option can never break a script. `optarg` is NULL if a value is missing.
 */
static int next_option(int count, char **words)
{
	const char *word = words[optind];
	int found = getopt_long(count, words, "+:o:", long_options, NULL);

	if (found == ':') {
		found = optopt;
		optarg = NULL;
	}
	for (const struct option *option = long_options; option->name; option++)
		if (option->val == found)
			return strcmp(word + strlen("--"), option->name) ? 0 : found;
	return strcmp(word, "-o") ? 0 : OUTPUT;
}

/* The first word is the command's name. */
static enum status parse(const struct command *command, int count, char **words,
			 struct options *options)
{
	int given = 0;

	for (const char *word; (word = words[optind]) && *word == '-';) {
		int option = next_option(count, words) & command->options;

		if (option & given & (REQUIRE | TIMEOUT | OUTPUT))
			return misused(command, text("%s is given twice", word));
		given |= option;
		if (!option || (option == OUTPUT && !(options->output = optarg)))
			return misused(command, text("unexpected %s", word));
		if (option == REQUIRE && !(options->requirement = parse_requirement(optarg)))
			return misused(command,
				       "--require takes audit, enforce, compartments or keys");
		if (option == TIMEOUT && !(options->milliseconds = parse_seconds(optarg)))
			return misused(
				command,
				text("--timeout takes a number of seconds, above 0 and up to %d",
				     LONGEST_SECONDS));
	}
	options->json = given & JSON;
	options->audit = given & AUDIT;
	options->profile = given & PROFILE;
	options->follow = given & FOLLOW;
	options->gates_only = given & GATES_ONLY;
	options->software = given & SOFTWARE;
	options->allow_removal = given & ALLOW_REMOVAL;
	words += optind;
	if (options->gates_only && options->software)
		return misused(command, "--gates-only and --software exclude each other");
	if (command->options & OUTPUT && !options->output)
		return misused(command, "-o is missing");
	if (command->most_operands && !*words)
		return misused(command, "a name is missing");
	for (int i = 0; words[i]; i++)
		if (i == command->most_operands)
			return misused(command, text("unexpected %s", words[i]));
	options->operands = words;
	return FINE;
}

static enum status run(const struct command *command, int count, char **words)
{
	struct options options = { .milliseconds = DEFAULT_MILLISECONDS };
	enum status status;

	for (char **word = words; *word; word++)
		if (is_help(*word))
			return usage(stdout, FINE);
	status = parse(command, count, words, &options);
	if (status)
		return status;
	if (geteuid())
		return fail(FAILED, "only root can do this; run it with sudo");
	if (!exists("/sys/module") || !exists("/proc/self"))
		return fail(UNSUPPORTED, "/proc and /sys are needed; mount them");
	/* No lock under modprobe: its caller may be a module that the lock's owner is loading. */
	if (command->changes_kernel && !(command->run == command_load && getenv("MODPROBE_MODULE")))
		wait_for_turn();
	return command->run(&options);
}

static enum status dispatch(int count, char **words)
{
	if (count < 2)
		return usage(stderr, UNUSABLE);
	if (is_help(words[1]))
		return usage(stdout, FINE);
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
		if (!strcmp(words[1], commands[i].name))
			return run(&commands[i], count - 1, words + 1);
	return fail(UNUSABLE, "no command %s; see kofferdam-ctl --help", words[1]);
}

int main(int count, char **words)
{
	enum status status = dispatch(count, words);

	if ((fflush(stdout) || ferror(stdout)) && !status)
		return fail(FAILED, "the command succeeded, but its output could not be written");
	return status;
}
