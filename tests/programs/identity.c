// SPDX-License-Identifier: MIT
/*
 * Changes its credentials in every way that the kernel offers, and prints what came of it:
 *   identity ids       the set*id family, groups, capabilities and access(), also by int 0x80
 *   identity threads   setresuid() while other threads open files
 *   identity keys      give the parent a session keyring, and make one for a thread
 *   identity spaces    make a user namespace, and join it from another process
 *   identity hold N COMMAND  run a command while N creds are in use
 *   identity loop WHAT N   read, write, stat or open N times
 *   identity then LINE FILE  write a line to a file, and then ask for the user ID by int 0x80
 */
#include <err.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/capability.h>
#include <linux/keyctl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/fsuid.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define MUST(call)                           \
	({                                   \
		long result_ = (call);       \
		if (result_ < 0)             \
			err(1, "%s", #call); \
		result_;                     \
	})

#define GETEUID_32 201
#define SETRESUID_32 208

static long call_32(long number, long a, long b, long c)
{
	asm volatile("int $0x80"
		     : "+a"(number)
		     : "b"(a), "c"(b), "d"(c)
		     : "r8", "r9", "r10", "r11", "memory");
	return number;
}

static void show(void)
{
	FILE *file = fopen("/proc/self/status", "r");

	for (char line[200]; file && fgets(line, sizeof(line), file);)
		if (strstr("Uid: Gid: Grou CapI CapP CapE CapB CapA", strndupa(line, 4)))
			fputs(line, stdout);
}

static void ids(void)
{
	struct __user_cap_header_struct header = { _LINUX_CAPABILITY_VERSION_3, 0 };
	struct __user_cap_data_struct caps[2] = { { 0xc1, 0xc1, 1 } };

	MUST(prctl(PR_CAPBSET_DROP, CAP_SYS_BOOT) | prctl(PR_SET_KEEPCAPS, 1));
	MUST(setgroups(2, (gid_t[]){ 5, 6 }) | setgid(1) | setregid(2, 3) | setresgid(4, 5, 6));
	MUST(setreuid(7, 0));
	printf("%d\n", access("/proc/1/mem", W_OK));
	setfsuid(8), setfsgid(9);
	show();
	MUST(call_32(SETRESUID_32, 10, 0, 11) | setuid(12));
	MUST(syscall(SYS_capset, &header, caps));
	MUST(prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, CAP_CHOWN, 0, 0));
	show();
	printf("%ld\n", call_32(GETEUID_32, 0, 0, 0));
}

static volatile int is_over;

static void *open_files(void *unused)
{
	while (!is_over) {
		int files[100];

		for (int i = 0; i < 100; i++)
			files[i] = MUST(open("/dev/null", O_RDONLY));
		for (int i = 0; i < 100; i++)
			close(files[i]);
	}
	return unused;
}

static void threads(void)
{
	pthread_t others[3];

	for (int i = 0; i < 3; i++)
		pthread_create(&others[i], NULL, open_files, NULL);
	for (int user = 1; user <= 30; user++)
		MUST(setresuid(user, -1, -1));
	is_over = 1;
	for (int i = 0; i < 3; i++)
		pthread_join(others[i], NULL);
	printf("%d\n", getuid());
}

static long keyring(long which, int create)
{
	return syscall(SYS_keyctl, KEYCTL_GET_KEYRING_ID, which, create);
}

static void keys(void)
{
	long before = MUST(syscall(SYS_keyctl, KEYCTL_JOIN_SESSION_KEYRING, NULL));

	if (!MUST(fork())) {
		MUST(syscall(SYS_keyctl, KEYCTL_JOIN_SESSION_KEYRING, NULL));
		_exit(MUST(syscall(SYS_keyctl, KEYCTL_SESSION_TO_PARENT)));
	}
	wait(NULL);
	printf("%d %d\n", keyring(KEY_SPEC_SESSION_KEYRING, 0) != before,
	       keyring(KEY_SPEC_THREAD_KEYRING, 1) > 0);
}

static void spaces(void)
{
	pid_t child = MUST(syscall(SYS_clone, CLONE_NEWUSER | SIGCHLD, 0, 0, 0, 0));
	char path[40];

	if (!child)
		pause();
	snprintf(path, sizeof(path), "/proc/%d/ns/user", child);
	MUST(setns(MUST(open(path, O_RDONLY)), CLONE_NEWUSER));
	kill(child, SIGKILL);
	printf("%d\n", getuid());
}

/* Each file keeps the cred that opened it. */
static void hold(long count, const char *command)
{
	MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 2 * count, 2 * count }));
	for (; count; count--)
		MUST(setgid(count) | open("/dev/null", O_RDONLY | O_CLOEXEC));
	MUST(system(command));
}

static void loop(const char *what, long count)
{
	int file = MUST(open("/dev/zero", O_RDWR));
	struct stat facts;

	for (char byte = 0; count; count--)
		MUST(!strcmp(what, "read")    ? read(file, &byte, 1)
		     : !strcmp(what, "write") ? write(file, &byte, 1)
		     : !strcmp(what, "stat")  ? stat("/etc/passwd", &facts)
					      : close(MUST(open("/etc/passwd", O_RDONLY))));
}

int main(int count, char **words)
{
	const char *command = count > 1 ? words[1] : "";

	if (!strcmp(command, "ids")) {
		ids();
	} else if (!strcmp(command, "threads")) {
		threads();
	} else if (!strcmp(command, "keys")) {
		keys();
	} else if (!strcmp(command, "spaces")) {
		spaces();
	} else if (!strcmp(command, "hold") && count == 4) {
		hold(atol(words[2]), words[3]);
	} else if (!strcmp(command, "loop") && count == 4) {
		loop(words[2], atol(words[3]));
	} else if (!strcmp(command, "then") && count == 4) {
		MUST(write(MUST(open(words[3], O_WRONLY)), words[2], strlen(words[2])));
		printf("%ld\n", call_32(GETEUID_32, 0, 0, 0));
	} else {
		errx(2, "unknown command");
	}
	return 0;
}
