// SPDX-License-Identifier: MIT
/*
 * Uses kernel features that a shell cannot, and prints what happened:
 *   probe filter        run a JIT-compiled program, and fetch its code
 *   probe fentry ID     count getppid calls through a BPF trampoline on the function with that ID
 *   probe peek ADDRESS  have a BPF program read kernel memory
 *   probe apply POLICY  ask the gatekeeper to enforce, with none of kofferdam-ctl's checks
 *   probe touch ADDRESS read a kernel address from user mode
 *   probe constant      run a program that returns 0x300f, and leave a process that keeps it loaded
 *   probe msr MSR BITS  flip bits in an MSR of the first CPU, and flip them back
 *   probe ldt           read through a segment of an LDT
 *   probe ioperm        read a port, with permission and then without
 *   probe perf COMMAND  sample the first CPU's stacks while a command runs
 *   probe memory        use huge pages, move and protect mappings, swap them out, and fork
 *   probe huge          take a huge page and stop; then split it, and wait
 *   probe ids           print the real and the effective user ID
 *   probe hibernate     save an image of the system to a file, and go back to it
 *   probe kexec KERNEL INITRAMFS OPTIONS  start that kernel
 *   probe kdump KERNEL INITRAMFS OPTIONS  load it, to be started by a panic
 */
#include <asm/ldt.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/bpf.h>
#include <linux/kexec.h>
#include <linux/perf_event.h>
#include <linux/suspend_ioctls.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/io.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/reboot.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include "../../gatekeeper-kmod/include/abi.h"

#define PAGE 4096
#define MODULES 0xffffffffc0000000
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

static long must(long result, const char *what)
{
	if (result < 0)
		err(1, "%s", what);
	return result;
}

static void constant(void)
{
	const struct bpf_insn code[] = { MOVE(0, 0x300f), EXIT };
	int result = run(LOAD(code, BPF_PROG_TYPE_SOCKET_FILTER, 0, 0), 64);
	pid_t keeper = must(fork(), "fork");

	if (keeper)
		printf("%#x %d\n", result, keeper);
	else
		pause();
}

static void msr(unsigned long number, unsigned long bits)
{
	int file = must(open("/dev/cpu/0/msr", O_RDWR), "open");
	unsigned long before, value, after;
	int error;

	must(pread(file, &before, sizeof(before), number), "read");
	value = before ^ bits;
	error = pwrite(file, &value, sizeof(value), number) < 0 ? errno : 0;
	must(pread(file, &after, sizeof(after), number), "read");
	if (after != before)
		must(pwrite(file, &before, sizeof(before), number), "restore");
	printf("error %d, flipped %#lx\n", error, before ^ after);
}

static void ldt(void)
{
	int *page = mmap(NULL, PAGE, PROT_READ | PROT_WRITE,
			 MAP_PRIVATE | MAP_ANONYMOUS | MAP_32BIT, -1, 0);
	struct user_desc segment = { .base_addr = POINTER(page), .limit = PAGE, .seg_32bit = 1 };
	const int first_in_ldt = 7;
	int value;

	*page = 0x5eed;
	must((int)syscall(SYS_modify_ldt, 1, &segment, sizeof(segment)), "modify_ldt");
	/* The LDT must come back after other tasks have run. */
	usleep(20000);
	asm volatile("mov %1, %%gs; mov %%gs:0, %0" : "=r"(value) : "r"(first_in_ldt) : "memory");
	printf("read %#x\n", value);
}

static void report_refusal(int signal)
{
	dprintf(1, "then signal %d\n", signal);
	_exit(0);
}

static void ports(void)
{
	const int delay_port = 0x80;

	must(ioperm(delay_port, 1, 1), "ioperm");
	usleep(20000);
	inb(delay_port);
	dprintf(1, "allowed, ");
	signal(SIGSEGV, report_refusal);
	must(ioperm(delay_port, 1, 0), "ioperm");
	inb(delay_port);
}

/* By the clock, since QEMU has no counters. */
static void perf(const char *command)
{
	struct perf_event_attr event = { .type = PERF_TYPE_SOFTWARE,
					 .size = sizeof(event),
					 .config = PERF_COUNT_SW_CPU_CLOCK,
					 .sample_period = 10000000,
					 .sample_type = PERF_SAMPLE_IP | PERF_SAMPLE_CALLCHAIN };
	int file = must(syscall(SYS_perf_event_open, &event, -1, 0, -1, 0), "perf_event_open");
	struct perf_event_mmap_page *ring =
		mmap(NULL, 129 * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	const struct {
		struct perf_event_header header;
		unsigned long ip, depth;
	} *sample;
	int count = 0;

	if (ring == MAP_FAILED || system(command))
		errx(1, "no ring, or the command failed");
	ioctl(file, PERF_EVENT_IOC_DISABLE, 0);
	for (size_t at = 0; at < ring->data_head; at += sample->header.size) {
		sample = (void *)ring + PAGE + at;
		count += sample->header.type == PERF_RECORD_SAMPLE && sample->ip >= MODULES &&
			 sample->depth > 5;
	}
	printf("%d stacks from modules\n", count);
}

static void copy_pages(int from, int to)
{
	static char page[PAGE];

	for (long size; (size = must(read(from, page, PAGE), "read"));)
		must(write(to, page, size), "write");
}

/* As uswsusp does it: 6.1's test_resume cannot open a device that is in use for swap. */
static void hibernate(void)
{
	int device = must(open("/dev/snapshot", O_RDONLY), "open");
	int image = must(open("/tmp", O_RDWR | O_TMPFILE, 0600), "open"), saving = 0;

	must(ioctl(device, SNAPSHOT_FREEZE), "freeze");
	must(ioctl(device, SNAPSHOT_CREATE_IMAGE, &saving), "snapshot");
	if (!saving) {
		puts("restored");
		return;
	}
	copy_pages(device, image);
	close(device);
	device = must(open("/dev/snapshot", O_WRONLY), "open");
	lseek(image, 0, SEEK_SET);
	copy_pages(image, device);
	must(ioctl(device, SNAPSHOT_FREEZE), "freeze");
	must(ioctl(device, SNAPSHOT_ATOMIC_RESTORE), "restore");
}

static void load_kernel(char **words, int flags)
{
	int kernel = must(open(words[0], O_RDONLY), words[0]);
	int root = must(open(words[1], O_RDONLY), words[1]);

	must(syscall(SYS_kexec_file_load, kernel, root, strlen(words[2]) + 1, words[2], flags),
	     "kexec_file_load");
}

static unsigned long sum(const unsigned char *bytes, size_t size)
{
	unsigned long total = 0;

	for (size_t at = 0; at < size; at += PAGE)
		total = total * 31 + bytes[at];
	return total;
}

static unsigned char *mapped(size_t size, int flags)
{
	unsigned char *bytes = (void *)must(
		(long)mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_ANONYMOUS | flags, -1, 0),
		"mmap");

	madvise(bytes, size, MADV_HUGEPAGE);
	for (size_t at = 0; at < size; at += PAGE)
		bytes[at] = at / PAGE;
	return bytes;
}

static void huge_page(void)
{
	unsigned char *bytes = mapped(4 << 20, MAP_PRIVATE);

	raise(SIGSTOP);
	must(mprotect(bytes + (2 << 20), PAGE, PROT_READ), "mprotect");
	pause();
}

static void memory(void)
{
	const size_t huge = 2 << 20, size = 3 * huge;
	unsigned char *own = mapped(size, MAP_PRIVATE),
		      *tlb = mapped(huge, MAP_SHARED | MAP_HUGETLB);
	pid_t child = must(fork(), "fork");

	/* This splits a huge page, in both. */
	own[huge + PAGE] += !child + 1;
	must(mprotect(own + huge, PAGE, PROT_READ), "mprotect");
	must(mprotect(own + huge, PAGE, PROT_READ | PROT_WRITE), "mprotect");
	if (!child)
		_exit(!++*tlb);
	waitpid(child, NULL, 0);
	own = (void *)must((long)mremap(own, huge, 8 * size, MREMAP_MAYMOVE), "mremap");
	must(madvise(own, 32 * PAGE, MADV_PAGEOUT), "madvise");
	printf("%lx %lx %d\n", sum(own, huge), sum(tlb, huge), own[4 * huge]);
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

		snprintf(request.policy, sizeof(request.policy), "%s", words[2]);
		ioctl(open("/proc/" KD_PROC_NAME, O_RDONLY), KD_SET_MODE, &request);
		puts(request.refusal);
	} else if (!strcmp(command, "touch")) {
		struct sigaction action = { .sa_sigaction = report_fault, .sa_flags = SA_SIGINFO };

		sigaction(SIGSEGV, &action, NULL);
		printf("read %d\n", *(volatile char *)number);
	} else if (!strcmp(command, "constant")) {
		constant();
	} else if (!strcmp(command, "msr") && count == 4) {
		msr(number, strtoul(words[3], NULL, 0));
	} else if (!strcmp(command, "ldt")) {
		ldt();
	} else if (!strcmp(command, "ioperm")) {
		ports();
	} else if (!strcmp(command, "perf") && count == 3) {
		perf(words[2]);
	} else if (!strcmp(command, "memory")) {
		memory();
	} else if (!strcmp(command, "huge")) {
		huge_page();
	} else if (!strcmp(command, "ids")) {
		printf("%d %d\n", getuid(), geteuid());
	} else if (!strcmp(command, "hibernate")) {
		hibernate();
	} else if (!strcmp(command, "kexec") && count == 5) {
		load_kernel(words + 2, 0);
		must(reboot(RB_KEXEC), "reboot");
	} else if (!strcmp(command, "kdump") && count == 5) {
		load_kernel(words + 2, KEXEC_FILE_ON_CRASH);
	} else {
		errx(2, "unknown command");
	}
	return 0;
}
