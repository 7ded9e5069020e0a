// SPDX-License-Identifier: MIT
/* Have a bundle applied at each boot of its kernel, and undo that. */
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ctl.h"

#define UNITS "/etc/systemd/system"
#define INITRAMFS_TOOLS "/usr/share/initramfs-tools/hook-functions"
#define DRACUT "/usr/lib/dracut/modules.d"
#define DRACUT_MODULE DRACUT "/90kofferdam"

extern const char boot_script[], apply_unit[], done_unit[], resumed_script[], early_script[],
	initramfs_tools_hook[], dracut_module[];

static const struct part {
	/* `path` is installed only if `needs` exists. */
	const char *path, *needs;
	/* The file's text and mode. If the mode is 0, `content` is a symlink's target. */
	const char *content;
	unsigned int mode;
} parts[] = {
	{ INSTALLED "/boot", "/", boot_script, 0755 },
	{ UNITS "/kofferdam.service", "/", apply_unit, 0644 },
	{ UNITS "/kofferdam-booted.service", "/", done_unit, 0644 },
	/* Enabled before kofferdam.service, so that every boot that applies can also finish. */
	{ UNITS "/multi-user.target.wants/kofferdam-booted.service", "/",
	  "../kofferdam-booted.service", 0 },
	{ UNITS "/system-update.target.wants/kofferdam-booted.service", "/",
	  "../kofferdam-booted.service", 0 },
	{ "/lib/systemd/system-sleep/kofferdam", "/", resumed_script, 0755 },
	{ UNITS "/sysinit.target.wants/kofferdam.service", "/", "../kofferdam.service", 0 },
	{ "/etc/initramfs-tools/hooks/kofferdam", INITRAMFS_TOOLS, initramfs_tools_hook, 0755 },
	{ "/etc/initramfs-tools/scripts/init-top/kofferdam", INITRAMFS_TOOLS, early_script, 0755 },
	{ DRACUT_MODULE "/kofferdam.sh", DRACUT, early_script, 0755 },
	{ DRACUT_MODULE "/module-setup.sh", DRACUT, dracut_module, 0755 },
};

static int put_part(const struct part *part)
{
	int error;

	if (part->mode)
		return write_file(part->path, part->content, part->mode);
	error = make_folders(dirname(text("%s", part->path)));
	return error ?: symlink(part->content, part->path) && errno != EEXIST ? errno : 0;
}

/* Copies the bundle to `folder`, replacing any old copy atomically. */
static int copy_bundle(const struct bundle *bundle, const char *folder,
		       const struct options *options)
{
	const char *temporary = INSTALLED "/.new", *name;
	int error = remove_all(temporary);
	json_t *hash;

	json_object_foreach(json_object_get(bundle->manifest, "files"), name, hash)
		error = error
				?: strstr(name, "..")
				   ? EINVAL
				   : copy_file(text("%s/%s", bundle->folder, name),
					       text("%s/%s", temporary, name),
					       strcmp(name, "kofferdam-ctl") ? 0644 : 0755);
	error = error
			?: copy_file(text("%s/manifest.json", bundle->folder),
				     text("%s/manifest.json", temporary), 0644);
	error = error
			?: write_file(text("%s/" BOOT_OPTIONS, temporary),
				      text("%s %s\n", options->audit ? "--audit" : "",
					   options->gates_only ? "--gates-only"
					   : options->software ? "--software"
							       : ""),
				      0644);
	if (!error && (exists("%s", folder)
			       ? renameat2(AT_FDCWD, temporary, AT_FDCWD, folder, RENAME_EXCHANGE)
			       : rename(temporary, folder)))
		error = errno;
	remove_all(temporary);
	return error ?: sync_folder_of(folder);
}

/* Runs a command. Its output goes to stderr, since stdout is only for our results. */
static bool succeeds(const char *const *words)
{
	posix_spawn_file_actions_t actions;
	pid_t child;
	int status;

	posix_spawn_file_actions_init(&actions);
	posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
	return !posix_spawnp(&child, *words, &actions, NULL, (char **)words, environ) &&
	       waitpid(child, &status, 0) == child && !status;
}

/* Skips a kernel that is not installed yet: its initramfs is made when it is installed. */
static enum status make_initramfs(const char *release)
{
	const char *const update[] = { "update-initramfs", "-u", "-k", release, NULL };
	const char *const dracut[] = { "dracut", "--force", "--kver", release, NULL };
	const char *const *command = exists(INITRAMFS_TOOLS) ? update
				     : exists(DRACUT)	     ? dracut
							     : NULL;

	if (!command || !exists("/lib/modules/%s/modules.dep", release) || succeeds(command))
		return FINE;
	return fail(FAILED,
		    "%s failed, so the initramfs of %s is as it was; fix that, and run it by hand",
		    *command, release);
}

/* Without EFI, the bundle is applied only after the initramfs has loaded its drivers. */
static void warn_of_early_modules(const struct bundle *bundle)
{
	const char *name;
	json_t *module;

	json_object_foreach(json_object_get(bundle->manifest, "modules"), name, module)
		if (!exists("/sys/firmware/efi") && is_isolated(bundle, name) && is_loaded(name) &&
		    (json_is_true(json_object_get(module, "strict")) ||
		     json_is_false(json_object_get(module, "attachable"))))
			fail(FINE,
			     "%s cannot be attached, so if the initramfs loads it, the bundle will not be applied",
			     name);
}

enum status command_install(const struct options *options)
{
	struct bundle bundle = { .gates_only = options->gates_only, .software = options->software };
	enum status status = require_fit_at_boot(&bundle);
	const char *release = string_at(json_object_get(bundle.manifest, "kernel"), "release");
	const char *path = text(INSTALLED "/%s", release);
	const char *problem;
	json_t *removals;
	int error;

	if (status)
		return status;
	if (!*release || *release == '.' || *release == '-' || strchr(release, '/') ||
	    strchr(release, ' ') || !strcmp(release, "boot"))
		return fail(UNUSABLE, "the kernel's release, %s, cannot name a folder", release);
	if (!exists("/usr/lib/systemd/systemd") && !exists("/lib/systemd/systemd"))
		return fail(UNSUPPORTED,
			    "this machine has no systemd; have its init run kofferdam-ctl apply");
	removals = removals_by_install(&bundle, path);
	if (!options->allow_removal && (problem = forbidden_removals(removals)))
		return fail(FAILED, "from the next boot on, %s", problem);
	warn_of_early_modules(&bundle);
	error = copy_bundle(&bundle, path, options);
	for (size_t i = 0; !error && i < ARRAY_SIZE(parts); i++)
		if (exists("%s", parts[i].needs) && (error = put_part(&parts[i])))
			path = parts[i].path;
	if (error)
		return fail(FAILED, "%s: %s; fix that and run install again, or run uninstall",
			    path, strerror(error));
	/* Clear the failed-boot mark last: the old initramfs would retry the bundle that failed. */
	if ((status = make_initramfs(release) ?: forget_failed_boot()))
		return status;
	printf("Installed for %s. It is applied%s from the next boot on; kofferdam=off on the kernel's command line skips it.\n",
	       printable(release, strlen(release)),
	       options->audit ? " in audit mode, which blocks nothing," : "");
	print_removals("Taken away from the next boot on", removals);
	return FINE;
}

enum status command_uninstall(const struct options *options __attribute__((unused)))
{
	json_t *releases = folders_of(INSTALLED "/*/manifest.json"), *release;
	const char *path = INSTALLED;
	enum status status = FINE;
	int error = 0;
	size_t i;

	for (i = ARRAY_SIZE(parts); !error && i--;)
		error = remove_all(path = parts[i].path);
	error = error ?: remove_all(path = DRACUT_MODULE);
	if (error)
		return fail(FAILED, "%s: %s; fix that and run uninstall again", path,
			    strerror(error));
	json_array_foreach(releases, i, release)
		status = make_initramfs(json_string_value(release)) ?: status;
	/* Remove the bundles last, so that a retry still knows which initramfs images have one. */
	if (!status && (error = remove_all(INSTALLED) ?: remove_all(MODPROBE_RULES)))
		return fail(FAILED, INSTALLED ": %s", strerror(error));
	if (!(status = status ?: forget_failed_boot()))
		puts("Nothing is applied at boot any more. What is in force stays so until a revert.");
	return status;
}
