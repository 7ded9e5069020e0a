// SPDX-License-Identifier: MIT
/*
 * measure OPERATION COUNT [ARGUMENT...] repeats one operation, and prints the nanoseconds that
 * took. The same stretch lies between two marks, for an emulator that counts.
 */
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "marks.h"

#define TEXT(...) #__VA_ARGS__
#define MARK(...) asm volatile(".byte " TEXT(__VA_ARGS__) : : : "memory")
#define MUST(call) must(call, #call)

#define PAGE 4096
#define PACKET_BYTES 64
#define DISCARD_PORT 9
/* Long enough for each packet to be handled by itself, with no batching to flatter the count. */
#define PACKET_GAP_MICROSECONDS 2000
#define PATIENCE_SECONDS 10

static char block[PAGE];
static char **arguments;
static long count;
static int near, far;
static pid_t partner;

static long must(long result, const char *call)
{
	if (result < 0)
		err(1, "%s", call);
	return result;
}

static void null_call(void)
{
	syscall(SYS_getppid);
}

static void open_devices(void)
{
	near = MUST(open("/dev/null", O_WRONLY));
	far = MUST(open("/dev/zero", O_RDONLY));
}

static void read_byte(void)
{
	MUST(read(far, block, 1));
}

static void write_byte(void)
{
	MUST(write(near, block, 1));
}

static void stat_file(void)
{
	MUST(stat(*arguments, &(struct stat){}));
}

static void open_file(void)
{
	close(MUST(open(*arguments, O_RDONLY)));
}

static void run_child(const char *program, char **words)
{
	pid_t child = MUST(fork());
	int status;

	if (!child && program) {
		dup2(STDERR_FILENO, STDOUT_FILENO);
		execvp(program, words);
		err(127, "%s", program);
	}
	if (!child)
		_exit(0);
	MUST(waitpid(child, &status, 0));
	if (status)
		errx(1, "%s failed with status %#x", program ?: "a child", status);
}

static void fork_and_exit(void)
{
	run_child(NULL, NULL);
}

static void fork_and_exec(void)
{
	run_child("/proc/self/exe", (char *[]){ "measure", "nothing", NULL });
}

static void run_command(void)
{
	run_child(*arguments, arguments);
}

static char *pages;

static void map_pages(void)
{
	size_t size = (count + 1) * PAGE;

	pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (pages == MAP_FAILED)
		err(1, "mmap");
	madvise(pages, size, MADV_NOHUGEPAGE);
}

static void touch_page(void)
{
	*(volatile char *)pages = 1;
	pages += PAGE;
}

static void round_trip(void)
{
	MUST(write(near, block, 1));
	if (MUST(read(far, block, 1)) != 1)
		errx(1, "the other end has gone");
}

static void start_echo(int from, int to)
{
	if ((partner = MUST(fork())))
		return;
	while (read(from, block, 1) == 1 && write(to, block, 1) == 1)
		;
	_exit(0);
}

static void open_pipes(void)
{
	int there[2], back[2];

	MUST(pipe(there));
	MUST(pipe(back));
	near = there[1];
	far = back[0];
	start_echo(there[0], back[1]);
}

/* On any free port, which `address` receives. A lost packet is an error, and not a hang. */
static int bound_socket(int type, const char *host, struct sockaddr_in *address)
{
	struct timeval patience = { PATIENCE_SECONDS, 0 };
	int made = MUST(socket(AF_INET, type, 0));

	*address = (struct sockaddr_in){ AF_INET, 0, { inet_addr(host) }, {} };
	MUST(setsockopt(made, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience)));
	MUST(bind(made, (void *)address, sizeof(*address)));
	MUST(getsockname(made, (void *)address, &(socklen_t){ sizeof(*address) }));
	return made;
}

static void open_udp(void)
{
	struct sockaddr_in ours, theirs;
	int other = bound_socket(SOCK_DGRAM, "127.0.0.1", &theirs);

	near = far = bound_socket(SOCK_DGRAM, "127.0.0.1", &ours);
	MUST(connect(near, (void *)&theirs, sizeof(theirs)));
	MUST(connect(other, (void *)&ours, sizeof(ours)));
	start_echo(other, other);
}

static void open_tcp(void)
{
	struct sockaddr_in ours, theirs;
	int listener = bound_socket(SOCK_STREAM, "127.0.0.1", &theirs), other;

	MUST(listen(listener, 1));
	near = far = bound_socket(SOCK_STREAM, "127.0.0.1", &ours);
	MUST(connect(near, (void *)&theirs, sizeof(theirs)));
	other = MUST(accept(listener, NULL, NULL));
	MUST(setsockopt(near, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)));
	MUST(setsockopt(other, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)));
	start_echo(other, other);
}

static void open_log(void)
{
	near = MUST(open(*arguments, O_WRONLY | O_CREAT | O_APPEND, 0644));
}

static void append(void)
{
	if (MUST(write(near, block, PAGE)) != PAGE)
		errx(1, "%s is full", *arguments);
}

static void open_sender(void)
{
	near = MUST(socket(AF_INET, SOCK_DGRAM, 0));
}

static void send_packet(void)
{
	struct sockaddr_in to = { AF_INET, htons(DISCARD_PORT), { inet_addr(*arguments) }, {} };

	MUST(sendto(near, block, PACKET_BYTES, 0, (void *)&to, sizeof(to)));
	usleep(PACKET_GAP_MICROSECONDS);
}

/* The arguments are the receiver's address, and the file of its network namespace. */
static void open_both_ends(void)
{
	struct sockaddr_in theirs;

	open_sender();
	MUST(setns(MUST(open(arguments[1], O_RDONLY)), CLONE_NEWNET));
	far = bound_socket(SOCK_DGRAM, arguments[0], &theirs);
	MUST(connect(near, (void *)&theirs, sizeof(theirs)));
}

static void pass_packet(void)
{
	MUST(send(near, block, PACKET_BYTES, 0));
	MUST(recv(far, block, PAGE, 0));
}

static const struct operation {
	const char *name;
	int least_arguments;
	void (*prepare)(void), (*run)(void);
} operations[] = {
	{ "null", 0, NULL, null_call },		  { "read", 0, open_devices, read_byte },
	{ "write", 0, open_devices, write_byte }, { "stat", 1, NULL, stat_file },
	{ "open", 1, NULL, open_file },		  { "fork", 0, NULL, fork_and_exit },
	{ "exec", 0, NULL, fork_and_exec },	  { "fault", 0, map_pages, touch_page },
	{ "pipe", 0, open_pipes, round_trip },	  { "udp", 0, open_udp, round_trip },
	{ "tcp", 0, open_tcp, round_trip },	  { "append", 1, open_log, append },
	{ "send", 1, open_sender, send_packet },  { "packet", 2, open_both_ends, pass_packet },
	{ "command", 1, NULL, run_command },
};

static long now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000L + time.tv_nsec;
}

static void measure(const struct operation *operation)
{
	long start;

	/* Let deferred work from before finish. That is free where idle time is skipped. */
	sleep(atoi(getenv("SETTLE_SECONDS") ?: "0"));
	if (operation->prepare)
		operation->prepare();
	start = now();
	MARK(MARK_BEGIN);
	for (long left = count; left > 0; left--)
		operation->run();
	MARK(MARK_END);
	printf("%ld\n", now() - start);
}

static void stop_partner(void)
{
	if (partner > 0 && !kill(partner, SIGKILL))
		waitpid(partner, NULL, 0);
}

int main(int total, char **words)
{
	if (total == 2 && !strcmp(words[1], "nothing"))
		return 0;
	/* A server that runs as soon as it can takes the same turns with its client every time. */
	if (total > 2 && !strcmp(words[1], "urgently")) {
		if (sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){ .sched_priority = 1 }))
			warn("no real-time priority");
		MUST(execvp(words[2], words + 2));
	}
	for (size_t i = 0; i < sizeof(operations) / sizeof(*operations); i++) {
		if (total < 3 + operations[i].least_arguments ||
		    strcmp(words[1], operations[i].name))
			continue;
		count = atol(words[2]);
		arguments = words + 3;
		atexit(stop_partner);
		measure(&operations[i]);
		return 0;
	}
	errx(2, "usage: measure OPERATION COUNT [ARGUMENT...]");
}
