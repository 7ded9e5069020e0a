// SPDX-License-Identifier: MIT
/*
 * Apply an installed bundle during boot. A mark that survives a crash is set first, and cleared
 * when the boot finishes; a boot that finds an old mark skips the bundle. In the initramfs only an
 * EFI variable can hold the mark, so without EFI variables the early stage does nothing.
 */
#include <errno.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "ctl.h"

#define EFI_VARIABLES "/sys/firmware/efi/efivars"
#define EFI_MARK EFI_VARIABLES "/KofferdamBooting-5b0cbb1e-7a52-4f6d-9b41-0c6f2d1e8a73"
#define FILE_MARK "/etc/kofferdam-booting"
/* Exists once this boot has set the mark and applied the bundle. */
#define TRIED "/run/kofferdam"

static bool has_efi_variables(void)
{
	return exists(EFI_VARIABLES) &&
	       (!syscall(SYS_mount, "efivarfs", EFI_VARIABLES, "efivarfs", 0, NULL) ||
		errno == EBUSY);
}

static int clear_efi_mark(void)
{
	int file = open(EFI_MARK, O_RDONLY | O_CLOEXEC), flags = 0;

	/* efivarfs makes unknown variables immutable, so clear that flag first. */
	if (file >= 0)
		ioctl(file, FS_IOC_SETFLAGS, &flags);
	close(file);
	return remove_all(EFI_MARK);
}

static bool set_efi_mark(void)
{
	/* Attributes (non-volatile, boot-service and runtime access), then one byte of data. */
	static const char value[] = { 7, 0, 0, 0, 1 };
	int file = open(EFI_MARK, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
	bool done = file >= 0 && write(file, value, sizeof(value)) == sizeof(value);

	close(file);
	/* A failed write, as when the firmware's store is full, can leave an empty file. */
	if (!done)
		clear_efi_mark();
	return done;
}

enum status forget_failed_boot(void)
{
	int error = clear_efi_mark() ?: remove_all(FILE_MARK) ?: sync_folder_of(FILE_MARK);

	return error ? fail(FAILED, "cannot clear the mark that makes boots skip the bundle: %s",
			    strerror(error))
		     : FINE;
}

static enum status not_applied(enum status status, const char *why)
{
	FILE *log = fopen("/dev/kmsg", "we");

	if (log) {
		fprintf(log, "<4>kofferdam: not applied, since %s\n", printable(why, strlen(why)));
		fclose(log);
	}
	return fail(status, "not applied, since %s", why);
}

/* Make udev and modprobe load the rewritten modules, or the vendor's after a revert. */
static void steer_modprobe(const struct bundle *bundle)
{
	const char *rules = "", *name;
	json_t *module;

	json_object_foreach(json_object_get(bundle->manifest, "modules"), name, module)
		if (is_isolated(bundle, name))
			rules = text(
				"%sinstall %s %s/kofferdam-ctl load %s $CMDLINE_OPTS || modprobe --ignore-install %s $CMDLINE_OPTS\n",
				rules, name, bundle->folder, name, name);
	if (write_file(MODPROBE_RULES, rules, 0644))
		fail(FINE,
		     "cannot write " MODPROBE_RULES ", so the vendor's modules will be attached");
}

static enum status apply_once(bool is_early)
{
	struct options options = { .milliseconds = DEFAULT_MILLISECONDS };
	bool has_efi = has_efi_variables();
	struct bundle bundle = {};
	const char *problem = open_bundle(&bundle), *flags;
	enum status status;

	if (exists(TRIED) || (is_early && !has_efi))
		return FINE;
	if (exists(EFI_MARK) || exists(FILE_MARK))
		return is_early
			       ? FINE
			       : not_applied(
					 FAILED,
					 "an earlier boot with it on did not finish; find out why, and run install again");
	if (problem)
		return not_applied(UNUSABLE, problem);
	flags = first_line("%s/" BOOT_OPTIONS, bundle.folder);
	options.audit = strstr(flags, "--audit");
	options.gates_only = bundle.gates_only = strstr(flags, "--gates-only");
	options.software = bundle.software = strstr(flags, "--software");
	if ((status = require_fit(&bundle)))
		return not_applied(status,
				   other_kernel(&bundle) ?: "it does not pass kofferdam-ctl check");
	if (!(has_efi && set_efi_mark()) && (is_early || write_file(FILE_MARK, "", 0644)))
		return is_early ? FINE
				: not_applied(
					  FAILED,
					  "a crash during this boot would go undetected: " FILE_MARK
					  " cannot be written");
	if ((status = command_apply(&options))) {
		forget_failed_boot();
		return not_applied(status, "apply has failed");
	}
	steer_modprobe(&bundle);
	return make_folders(TRIED)
		       ? fail(FAILED, "cannot make " TRIED ", so this boot counts as failed")
		       : FINE;
}

enum status command_boot(const struct options *options)
{
	const char *stage = options->operands[0];

	if (!strcmp(stage, "done"))
		return exists(TRIED) ? forget_failed_boot() : FINE;
	if (strcmp(stage, "early") && strcmp(stage, "late"))
		return fail(UNUSABLE, "no stage %s; there are early, late and done", stage);
	return apply_once(!strcmp(stage, "early"));
}
