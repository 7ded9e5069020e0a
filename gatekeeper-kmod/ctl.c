// SPDX-License-Identifier: MIT
/* kofferdam-ctl: the command line. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "ctl.h"

static const struct command {
	const char *name, *usage, *help;
	enum status (*run)(const struct options *options);
	bool changes_kernel;
} commands[] = {
	{ "check", "[--json]", "would apply work here? Changes nothing", command_check, false },
	{ "apply", "[--audit]", "check, then switch protection on", command_apply, true },
	{ "load", "NAME [PARAM=VALUE...]", "load a module of the bundle, and what it depends on",
	  command_load, true },
	{ "status", "[--json]", "what is in force; compartments; counters", command_status, false },
	{ "events", "[--json] [--follow]", "violations, one a line", command_events, false },
	{ "revert", "", "back to stock behaviour, without a reboot", command_revert, true },
};

static enum status usage(FILE *stream, enum status status)
{
	fprintf(stream, "Usage:\n");
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
		fprintf(stream, "  kofferdam-ctl %-6s %-22s %s\n", commands[i].name,
			commands[i].usage, commands[i].help);
	return status;
}

static bool is_help(const char *word)
{
	return !strcmp(word, "--help") || !strcmp(word, "-h");
}

/*
 * The lock is on a file that only root can open, so that no user can hold up a revert, and that is
 * always there, so that nothing is written. Without it, the gatekeeper still orders the changes.
 */
static void wait_for_turn(void)
{
	int file = open("/proc/vmallocinfo", O_RDONLY | O_CLOEXEC);

	if (file >= 0 && flock(file, LOCK_EX | LOCK_NB)) {
		fail(FINE, "waiting for another kofferdam-ctl to finish");
		flock(file, LOCK_EX);
	}
}

static enum status run(const struct command *command, char **words)
{
	bool takes_operands = !strncmp(command->usage, "NAME", 4);
	struct options options = {};

	for (; *words && **words == '-'; words++) {
		if (is_help(*words))
			return usage(stdout, FINE);
		if (!strstr(command->usage, text("[%s]", *words)))
			break;
		options.json |= !strcmp(*words, "--json");
		options.audit |= !strcmp(*words, "--audit");
		options.follow |= !strcmp(*words, "--follow");
	}
	if (takes_operands ? !*words || **words == '-' : !!*words)
		return fail(UNUSABLE, "%s; usage: kofferdam-ctl %s %s",
			    *words ? text("unexpected %s", *words) : "a name is missing",
			    command->name, command->usage);
	options.operands = words;

	if (geteuid())
		return fail(FAILED, "only root can do this; run it with sudo");
	if (!exists("/sys/module") || !exists("/proc/self"))
		return fail(UNSUPPORTED, "/proc and /sys are needed; mount them");
	if (command->changes_kernel)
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
			return run(&commands[i], words + 2);
	return fail(UNUSABLE, "no command %s; see kofferdam-ctl --help", words[1]);
}

int main(int count, char **words)
{
	enum status status = dispatch(count, words);

	if ((fflush(stdout) || ferror(stdout)) && !status)
		return fail(FAILED,
			    "the command was carried out, but its output could not be written");
	return status;
}
