// SPDX-License-Identifier: MIT
/*
 * Runs commands in a guest for the host, over the second serial port.
 *
 * A request is a 32-bit length and a shell command. Each reply frame is a kind, a 16-bit length
 * and data: 'r' once when ready, '1' and '2' for output, and 'x' with the exit status.
 */
#include <fcntl.h>
#include <poll.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

#define FRAME_HEADER 3
#define SIGNAL_STATUS 128

static int port;

static void receive(void *data, size_t size)
{
	for (ssize_t got; size; data += got, size -= got)
		if ((got = read(port, data, size)) <= 0)
			exit(1);
}

static void send_frame(char kind, const void *data, uint16_t size)
{
	char frame[FRAME_HEADER + size];

	frame[0] = kind;
	memcpy(frame + 1, &size, sizeof(size));
	memcpy(frame + FRAME_HEADER, data, size);
	for (ssize_t sent = 0, now; sent < (ssize_t)sizeof(frame); sent += now)
		if ((now = write(port, frame + sent, sizeof(frame) - sent)) < 0)
			exit(1);
}

/* Relay output until the command has ended and nothing is waiting. Its children may live on. */
static void relay(int output, int errors, pid_t child)
{
	struct pollfd waits[] = { { output, POLLIN, 0 },
				  { errors, POLLIN, 0 },
				  { syscall(SYS_pidfd_open, child, 0), POLLIN, 0 } };
	char buffer[4096];

	while (poll(waits, 3, -1) > 0 && (waits[0].revents || waits[1].revents)) {
		for (int i = 0; i < 2; i++) {
			ssize_t size =
				waits[i].revents ? read(waits[i].fd, buffer, sizeof(buffer)) : -1;

			if (size > 0)
				send_frame('1' + i, buffer, size);
			else if (!size)
				waits[i].fd = -1;
		}
	}
	close(waits[2].fd);
}

static void run(const char *command)
{
	int output[2], errors[2], status;
	pid_t child;
	char code;

	if (pipe2(output, O_CLOEXEC) || pipe2(errors, O_CLOEXEC) || (child = fork()) < 0)
		exit(1);
	if (!child) {
		dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), 0);
		dup2(output[1], 1);
		dup2(errors[1], 2);
		execl("/bin/sh", "sh", "-c", command, NULL);
		_exit(127);
	}
	close(output[1]);
	close(errors[1]);
	relay(output[0], errors[0], child);
	close(output[0]);
	close(errors[0]);
	waitpid(child, &status, 0);
	code = WIFSIGNALED(status) ? SIGNAL_STATUS + WTERMSIG(status) : WEXITSTATUS(status);
	send_frame('x', &code, 1);
}

int main(void)
{
	struct termios settings;

	port = open("/dev/ttyS1", O_RDWR | O_NOCTTY | O_CLOEXEC);
	if (port < 0 || tcgetattr(port, &settings))
		return 1;
	cfmakeraw(&settings);
	cfsetspeed(&settings, B115200);
	settings.c_cflag |= CLOCAL;
	tcsetattr(port, TCSANOW, &settings);
	send_frame('r', "", 0);
	for (;;) {
		uint32_t size;
		char *command;

		receive(&size, sizeof(size));
		command = calloc(size + 1, 1);
		receive(command, size);
		run(command);
		free(command);
	}
}
