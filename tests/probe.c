// SPDX-License-Identifier: MIT
/*
 * Uses kernel features that a shell cannot, and prints what happened:
 *   probe filter        run a JIT-compiled program, and fetch its code
 *   probe fentry ID     count getppid calls through a BPF trampoline on the function with that ID
 *   probe peek ADDRESS  have a BPF program read kernel memory
 *   probe apply         ask the gatekeeper to enforce, with none of kofferdam-ctl's checks
 *   probe touch ADDRESS read a kernel address from user mode
 */
#include <err.h>
#include <fcntl.h>
#include <linux/bpf.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include "../gatekeeper-kmod/abi.h"

#define POINTER(value) ((unsigned long)(value))
#define MOVE(to, value) { BPF_ALU64 | BPF_MOV | BPF_K, to, 0, 0, value }
#define LOAD64(to, kind, low, high)                      \
	{ BPF_LD | BPF_DW | BPF_IMM, to, kind, 0, low }, \
	{                                                \
		0, 0, 0, 0, high                         \
	}
#define EXIT { BPF_JMP | BPF_EXIT, 0, 0, 0, 0 }
#define LOAD(code, ...) load(code, sizeof(code) / sizeof(code[0]), __VA_ARGS__)

static int bpf(int command, union bpf_attr *attributes)
{
	int result = syscall(SYS_bpf, command, attributes, sizeof(*attributes));

	if (result < 0)
		err(1, "bpf command %d", command);
	return result;
}

static int load(const struct bpf_insn *code, int count, int type, int attach_type, int function)
{
	static union bpf_attr attributes;

	attributes.prog_type = type;
	attributes.insn_cnt = count;
	attributes.insns = POINTER(code);
	attributes.license = POINTER("GPL");
	attributes.expected_attach_type = attach_type;
	attributes.attach_btf_id = function;
	return bpf(BPF_PROG_LOAD, &attributes);
}

static int run(int program, int packet_size)
{
	static union bpf_attr attributes;
	static char packet[64];

	attributes.test.prog_fd = program;
	attributes.test.data_in = packet_size ? POINTER(packet) : 0;
	attributes.test.data_size_in = packet_size;
	bpf(BPF_PROG_TEST_RUN, &attributes);
	return attributes.test.retval;
}

static void filter(void)
{
	const struct bpf_insn code[] = { MOVE(0, 0x5eed), EXIT };
	int program = LOAD(code, BPF_PROG_TYPE_SOCKET_FILTER, 0, 0);
	static union bpf_attr attributes;
	static struct bpf_prog_info info;
	static char compiled[256];

	info.jited_prog_len = sizeof(compiled);
	info.jited_prog_insns = POINTER(compiled);
	attributes.info.bpf_fd = program;
	attributes.info.info_len = sizeof(info);
	attributes.info.info = POINTER(&info);
	bpf(BPF_OBJ_GET_INFO_BY_FD, &attributes);
	printf("returned %#x, %s\n", run(program, 64),
	       memmem(compiled, sizeof(compiled), "\xed\x5e", 2) ? "compiled" : "not compiled");
}

static void fentry(int function)
{
	static union bpf_attr create = { .map_type = BPF_MAP_TYPE_ARRAY, 4, 8, 1 }, attach, look;
	int map = bpf(BPF_MAP_CREATE, &create), key = 0;
	const struct bpf_insn code[] = {
		LOAD64(1, BPF_PSEUDO_MAP_VALUE, map, 0),
		MOVE(2, 1),
		{ BPF_STX | BPF_DW | BPF_XADD, 1, 2, 0, 0 },
		MOVE(0, 0),
		EXIT,
	};
	long count;

	attach.raw_tracepoint.prog_fd =
		LOAD(code, BPF_PROG_TYPE_TRACING, BPF_TRACE_FENTRY, function);
	bpf(BPF_RAW_TRACEPOINT_OPEN, &attach);
	for (int i = 0; i < 3; i++)
		syscall(SYS_getppid);
	look.map_fd = map;
	look.key = POINTER(&key);
	look.value = POINTER(&count);
	bpf(BPF_MAP_LOOKUP_ELEM, &look);
	printf("%ld calls\n", count);
}

static void peek(unsigned long address)
{
	const struct bpf_insn code[] = {
		{ BPF_ALU64 | BPF_MOV | BPF_X, 1, 10, 0, 0 },
		{ BPF_ALU64 | BPF_ADD | BPF_K, 1, 0, 0, -8 },
		MOVE(2, 8),
		LOAD64(3, 0, address, address >> 32),
		{ BPF_JMP | BPF_CALL, 0, 0, 0, BPF_FUNC_probe_read_kernel },
		EXIT,
	};

	printf("%d\n", run(LOAD(code, BPF_PROG_TYPE_RAW_TRACEPOINT, 0, 0), 0));
}

static void report_fault(int signal, siginfo_t *info, void *context)
{
	dprintf(1, "signal %d, code %d, error %#llx\n", signal, info->si_code,
		((ucontext_t *)context)->uc_mcontext.gregs[REG_ERR]);
	_exit(0);
}

int main(int count, char **words)
{
	unsigned long number = count > 2 ? strtoul(words[2], NULL, 0) : 0;
	const char *command = count > 1 ? words[1] : "";

	if (!strcmp(command, "filter")) {
		filter();
	} else if (!strcmp(command, "fentry")) {
		fentry(number);
	} else if (!strcmp(command, "peek")) {
		peek(number);
	} else if (!strcmp(command, "apply")) {
		struct kd_request request = { .mode = KD_ENFORCE };

		ioctl(open("/proc/" KD_PROC_NAME, O_RDONLY), KD_SET_MODE, &request);
		puts(request.refusal);
	} else if (!strcmp(command, "touch")) {
		struct sigaction action = { .sa_sigaction = report_fault, .sa_flags = SA_SIGINFO };

		sigaction(SIGSEGV, &action, NULL);
		printf("read %d\n", *(volatile char *)number);
	} else {
		errx(2, "unknown command");
	}
	return 0;
}
