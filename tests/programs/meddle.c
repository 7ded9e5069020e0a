// SPDX-License-Identifier: MIT
/*
 * Runs a shell command under conditions that a shell cannot set up:
 *   meddle kill N COMMAND    kill it as it begins its Nth step, and print which kind that was
 *   meddle fentry ID COMMAND count, with BPF, the calls of the function with that ID meanwhile
 *   meddle fexit ID COMMAND  count its returns
 *   meddle user UID COMMAND  as that user
 */
#include <err.h>
#include <linux/bpf.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../../gatekeeper-kmod/include/abi.h"

static long must(long result, const char *what)
{
	if (result < 0)
		err(125, "%s", what);
	return result;
}

static void become(const char *command)
{
	must(execl("/bin/sh", "sh", "-c", command, NULL), "sh");
}

/* A step is a system call that can change the kernel. */
static const char *step_of(pid_t child)
{
	struct __ptrace_syscall_info call;

	must(ptrace(PTRACE_GET_SYSCALL_INFO, child, sizeof(call), &call), "ptrace");
	if (call.op != PTRACE_SYSCALL_INFO_ENTRY)
		return NULL;
	switch (call.entry.nr) {
	case SYS_init_module:
	case SYS_finit_module:
		return "load";
	case SYS_delete_module:
		return "unload";
	case SYS_ioctl:
		return (unsigned int)call.entry.args[1] == KD_SET_MODE ? "mode" : NULL;
	case SYS_write:
		return call.entry.args[0] > STDERR_FILENO ? "write" : "print";
	default:
		return NULL;
	}
}

/* A step that is tried again and again counts once. */
static int kill_at(long left, const char *command)
{
	pid_t child = must(fork(), "fork");
	const char *step, *last = "";
	int status, retrying = 0;

	if (!child) {
		must(ptrace(PTRACE_TRACEME, 0, 0, 0), "ptrace");
		become(command);
	}
	must(waitpid(child, &status, 0), "waitpid");
	ptrace(PTRACE_SETOPTIONS, child, 0, PTRACE_O_TRACESYSGOOD | PTRACE_O_EXITKILL);
	while (!ptrace(PTRACE_SYSCALL, child, 0, 0) && waitpid(child, &status, 0) == child &&
	       WIFSTOPPED(status)) {
		struct __ptrace_syscall_info call;

		step = step_of(child);
		if (!step) {
			ptrace(PTRACE_GET_SYSCALL_INFO, child, sizeof(call), &call);
			retrying |= call.op == PTRACE_SYSCALL_INFO_ENTRY &&
				    call.entry.nr == SYS_clock_nanosleep;
			continue;
		}
		left -= !(retrying && !strcmp(step, last));
		last = step;
		retrying = 0;
		if (!left) {
			kill(child, SIGKILL);
			waitpid(child, &status, 0);
			printf("killed at %s\n", step);
			return 0;
		}
	}
	return !WIFEXITED(status) || WEXITSTATUS(status);
}

static int bpf(int command, union bpf_attr *attributes)
{
	return must(syscall(SYS_bpf, command, attributes, sizeof(*attributes)), "bpf");
}

static int count_calls(int when, int function, const char *command)
{
	static union bpf_attr create = { .map_type = BPF_MAP_TYPE_ARRAY, 4, 8, 1 };
	static union bpf_attr load, attach, look;
	int map = bpf(BPF_MAP_CREATE, &create), key = 0, status;
	const struct bpf_insn code[] = {
		{ BPF_LD | BPF_DW | BPF_IMM, 1, BPF_PSEUDO_MAP_VALUE, 0, map },
		{ 0, 0, 0, 0, 0 },
		{ BPF_ALU64 | BPF_MOV | BPF_K, 2, 0, 0, 1 },
		{ BPF_STX | BPF_DW | BPF_XADD, 1, 2, 0, 0 },
		{ BPF_ALU64 | BPF_MOV | BPF_K, 0, 0, 0, 0 },
		{ BPF_JMP | BPF_EXIT, 0, 0, 0, 0 },
	};
	long count;

	load.prog_type = BPF_PROG_TYPE_TRACING;
	load.insn_cnt = sizeof(code) / sizeof(code[0]);
	load.insns = (unsigned long)code;
	load.license = (unsigned long)"GPL";
	load.expected_attach_type = when;
	load.attach_btf_id = function;
	attach.raw_tracepoint.prog_fd = bpf(BPF_PROG_LOAD, &load);
	bpf(BPF_RAW_TRACEPOINT_OPEN, &attach);
	status = system(command);
	look.map_fd = map;
	look.key = (unsigned long)&key;
	look.value = (unsigned long)&count;
	bpf(BPF_MAP_LOOKUP_ELEM, &look);
	printf("%ld seen\n", count);
	return status != 0;
}

int main(int count, char **words)
{
	long number = count == 4 ? strtol(words[2], NULL, 0) : 0;
	const char *how = number ? words[1] : "";

	if (!strcmp(how, "kill"))
		return kill_at(number, words[3]);
	if (!strcmp(how, "fentry"))
		return count_calls(BPF_TRACE_FENTRY, number, words[3]);
	if (!strcmp(how, "fexit"))
		return count_calls(BPF_TRACE_FEXIT, number, words[3]);
	if (!strcmp(how, "user")) {
		must(setuid(number), "setuid");
		become(words[3]);
	}
	errx(2, "unknown command");
}
