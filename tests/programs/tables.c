// SPDX-License-Identifier: GPL-2.0-or-later OR MIT
/*
 * Make, move and free page tables in a guest. Each command goes on in the background once it has
 * what it needs, and prints its PID.
 *
 *   tables hold COUNT [bind|interleave NODE_MASK]   so many PTE tables, under that memory policy
 *   tables churn                                    tables that keep moving, coming and going
 *   tables sleepers COUNT                           so many threads that sleep
 *   tables fault                                    one table, in a task named "faulting"
 */
#include <err.h>
#include <linux/mempolicy.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE 4096L
#define REGION (512 * PAGE)
#define MOVED 32
#define HUGE_PAGES 4
#define STACK 65536

static int ready[2];

/* The parent ends when the child says that it is ready, or fails if the child does. */
static void go_to_background(void)
{
	pid_t child;
	char byte;

	if (pipe(ready) || (child = fork()) < 0)
		err(1, "fork");
	if (!child)
		return;
	close(ready[1]);
	printf("%d\n", child);
	exit(read(ready[0], &byte, 1) != 1);
}

static void say_ready(void)
{
	close(1);
	close(2);
	if (write(ready[1], "", 1) != 1)
		exit(1);
}

static char *reserve(long regions, int advice)
{
	char *start = mmap(NULL, (regions + 1) * REGION, PROT_READ | PROT_WRITE,
			   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	if (start == MAP_FAILED || madvise(start, (regions + 1) * REGION, advice))
		err(1, "mmap");
	return start + (-(long)start & (REGION - 1));
}

/* A read maps the zero page, so each region costs only its table. */
static char *make_tables(long count)
{
	char *start = reserve(count, MADV_NOHUGEPAGE);

	for (long i = 0; i < count; i++)
		(void)*(volatile char *)(start + i * REGION);
	return start;
}

static void set_policy(const char *name, unsigned long nodes)
{
	int mode = strcmp(name, "bind") ? MPOL_INTERLEAVE : MPOL_BIND;

	if (syscall(SYS_set_mempolicy, mode, &nodes, 8 * sizeof(nodes)))
		err(1, "set_mempolicy");
}

/* The same tables go to and fro between two places, and must keep what they map. */
static void *keep_moving(void *unused __attribute__((unused)))
{
	char *here = reserve(MOVED, MADV_NOHUGEPAGE), *there = reserve(MOVED, MADV_NOHUGEPAGE),
	     *was;

	for (long i = 0; i < MOVED; i++)
		here[i * REGION] = i + 1;
	for (;; was = here, here = there, there = was) {
		long size = MOVED * REGION;

		if (mremap(here, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, there) != there ||
		    mmap(here, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) !=
			    here)
			abort();
		for (long i = 0; i < MOVED; i++)
			if (there[i * REGION] != i + 1)
				abort();
		usleep(300);
	}
}

/* Each child has deposits, turns them into tables, and ends. */
static void keep_freeing(void)
{
	for (int status;;) {
		if (!fork()) {
			char *huge = reserve(HUGE_PAGES, MADV_HUGEPAGE);

			munmap(make_tables(MOVED), MOVED * REGION);
			make_tables(MOVED);
			for (long i = 0; i < HUGE_PAGES; i++)
				(void)*(volatile char *)(huge + i * REGION);
			usleep(20000);
			for (long i = 0; i < HUGE_PAGES; i++)
				mprotect(huge + i * REGION, PAGE, PROT_READ);
			_exit(0);
		}
		if (wait(&status) < 0 || status)
			abort();
	}
}

static void *sleep_on(void *unused __attribute__((unused)))
{
	while (pause())
		;
	return NULL;
}

static void start_threads(long count, void *(*function)(void *))
{
	pthread_attr_t attributes;
	pthread_t thread;

	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, STACK);
	while (count--)
		if (pthread_create(&thread, &attributes, function, NULL))
			errx(1, "pthread_create");
}

int main(int total, char **words)
{
	const char *command = total > 1 ? words[1] : "";

	go_to_background();
	if (!strcmp(command, "hold") && (total == 3 || total == 5)) {
		if (total == 5)
			set_policy(words[3], atol(words[4]));
		make_tables(atol(words[2]));
		say_ready();
	} else if (!strcmp(command, "sleepers") && total == 3) {
		start_threads(atol(words[2]), sleep_on);
		say_ready();
	} else if (!strcmp(command, "churn")) {
		start_threads(1, keep_moving);
		say_ready();
		keep_freeing();
	} else if (!strcmp(command, "fault")) {
		volatile char *untouched = reserve(1, MADV_NOHUGEPAGE);

		say_ready();
		prctl(PR_SET_NAME, "faulting");
		return *untouched;
	} else {
		errx(2, "no such command");
	}
	sleep_on(NULL);
}
