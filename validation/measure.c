// SPDX-License-Identifier: MIT
/* Repeats one operation in a guest: measure null|append|send COUNT [FILE|ADDRESS] */
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define DISCARD_PORT 9
/* Long enough for each packet to be handled by itself, with no batching to flatter the count. */
#define PACKET_GAP_MICROSECONDS 2000

static char block[4096];

static void append(long count, const char *path)
{
	int file = open(path, O_WRONLY | O_CREAT | O_APPEND, 0644);

	while (count--)
		if (write(file, block, sizeof(block)) != sizeof(block))
			err(1, "%s", path);
}

static void send_packets(long count, const char *host)
{
	struct sockaddr_in to = { AF_INET, htons(DISCARD_PORT), { inet_addr(host) }, {} };
	int sender = socket(AF_INET, SOCK_DGRAM, 0);

	while (count--) {
		if (sendto(sender, block, 64, 0, (struct sockaddr *)&to, sizeof(to)) < 0)
			err(1, "%s", host);
		usleep(PACKET_GAP_MICROSECONDS);
	}
}

int main(int count, char **words)
{
	if (count == 3 && !strcmp(words[1], "null"))
		for (long left = atol(words[2]); left; left--)
			syscall(SYS_getppid);
	else if (count == 4 && !strcmp(words[1], "append"))
		append(atol(words[2]), words[3]);
	else if (count == 4 && !strcmp(words[1], "send"))
		send_packets(atol(words[2]), words[3]);
	else
		errx(2, "usage: measure null|append|send COUNT [FILE|ADDRESS]");
	return 0;
}
