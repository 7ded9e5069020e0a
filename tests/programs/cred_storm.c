// SPDX-License-Identifier: MIT
/*
 * Loads for sealed credentials:
 *   cred_storm churn N          on every CPU, N rounds of fork, open and setresuid; print the sum
 *   cred_storm threads N COMMAND  run a command while N threads live
 */
#include <err.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHANGES 50
#define STACK_BYTES 65536

static void move_to(int cpu)
{
	cpu_set_t set;

	CPU_ZERO(&set);
	CPU_SET(cpu, &set);
	if (sched_setaffinity(0, sizeof(set), &set))
		err(1, "sched_setaffinity");
}

/* Each file keeps a cred, and they all die on another CPU than made them. */
static void change_often(int last_cpu)
{
	for (uid_t user = 1; user <= CHANGES; user++)
		if (setresuid(user, -1, -1) || getuid() != user || open("/dev/null", O_RDONLY) < 0)
			err(1, "user %u", user);
	move_to(last_cpu);
}

static int succeeds(void)
{
	int status;

	return wait(&status) > 0 && !status;
}

static pid_t must_fork(void)
{
	pid_t child = fork();

	if (child < 0)
		err(1, "fork");
	return child;
}

static void churn_on(int cpu, int cpus, int rounds)
{
	move_to(cpu);
	for (int round = 0; round < rounds; round++) {
		if (!must_fork()) {
			change_often((cpu + round) % cpus);
			_exit(0);
		}
		if (!succeeds())
			_exit(1);
	}
	_exit(0);
}

static void churn(int rounds)
{
	int cpus = sysconf(_SC_NPROCESSORS_ONLN), done = 0;

	for (int cpu = 0; cpu < cpus; cpu++)
		if (!must_fork())
			churn_on(cpu, cpus, rounds);
	for (int cpu = 0; cpu < cpus; cpu++)
		done += rounds * succeeds();
	printf("%d\n", done);
}

static void *idle(void *unused)
{
	pause();
	return unused;
}

static void threads(int count, const char *command)
{
	pthread_attr_t small;
	pthread_t thread;

	pthread_attr_init(&small);
	pthread_attr_setstacksize(&small, STACK_BYTES);
	pthread_attr_setguardsize(&small, 0);
	for (int i = 0; i < count; i++)
		if (pthread_create(&thread, &small, idle, NULL))
			errx(1, "only %d threads could start", i);
	exit(system(command) != 0);
}

int main(int count, char **words)
{
	if (count == 3 && !strcmp(words[1], "churn"))
		churn(atoi(words[2]));
	else if (count == 4 && !strcmp(words[1], "threads"))
		threads(atoi(words[2]), words[3]);
	else
		errx(2, "unknown command");
	return 0;
}
