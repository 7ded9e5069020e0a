// SPDX-License-Identifier: MIT
/*
 * echo_back PROTOCOL LISTEN DIAL FILE
 *
 * Sends FILE to the address DIAL, and prints what comes back from a child that listens on the
 * address LISTEN in the network namespace "far".
 */
#include <err.h>
#include <fcntl.h>
#include <linux/tls.h>
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <stdbool.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define PORT 7000
#define CHUNK 32768

static const struct protocol {
	const char *name;
	int number, cipher;
	size_t key_size;
} protocols[] = {
	{ "tcp", IPPROTO_TCP, 0, 0 },
	{ "sctp", IPPROTO_SCTP, 0, 0 },
	{ "mptcp", IPPROTO_MPTCP, 0, 0 },
	{ "tls-aes", IPPROTO_TCP, TLS_CIPHER_AES_GCM_128,
	  sizeof(struct tls12_crypto_info_aes_gcm_128) },
	{ "tls-chacha", IPPROTO_TCP, TLS_CIPHER_CHACHA20_POLY1305,
	  sizeof(struct tls12_crypto_info_chacha20_poly1305) },
};

union address {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
};

#define must(call) checked(call, #call)

static long checked(long result, const char *call)
{
	if (result < 0)
		err(1, "%s", call);
	return result;
}

static const struct protocol *protocol_named(const char *name)
{
	for (size_t i = 0; i < sizeof(protocols) / sizeof(*protocols); i++)
		if (!strcmp(protocols[i].name, name))
			return &protocols[i];
	errx(2, "no protocol %s", name);
}

static union address parse(const char *text)
{
	union address address = { .v6.sin6_port = htons(PORT) };
	bool is_v6 = strchr(text, ':');
	void *number = is_v6 ? (void *)&address.v6.sin6_addr : &address.v4.sin_addr;

	address.any.sa_family = is_v6 ? AF_INET6 : AF_INET;
	if (inet_pton(address.any.sa_family, text, number) != 1)
		errx(2, "%s is no address", text);
	return address;
}

/* Both ends use one fixed key, in place of a handshake. */
static void start_tls(int stream, const struct protocol *protocol)
{
	union {
		struct tls_crypto_info info;
		struct tls12_crypto_info_chacha20_poly1305 longest;
	} key;

	if (!protocol->cipher)
		return;
	memset(&key, 'k', sizeof(key));
	key.info = (struct tls_crypto_info){ TLS_1_3_VERSION, protocol->cipher };
	must(setsockopt(stream, SOL_TCP, TCP_ULP, "tls", sizeof("tls")));
	must(setsockopt(stream, SOL_TLS, TLS_TX, &key, protocol->key_size));
	must(setsockopt(stream, SOL_TLS, TLS_RX, &key, protocol->key_size));
}

static void copy(int from, int to, off_t size)
{
	static char buffer[CHUNK];

	for (ssize_t got; size; size -= got) {
		if (!(got = must(read(from, buffer, sizeof(buffer)))))
			errx(1, "the stream ended %ld bytes early", size);
		for (ssize_t sent = 0; sent < got;)
			sent += must(write(to, buffer + sent, got - sent));
	}
}

int main(int count, char **words)
{
	const struct protocol *protocol;
	union address listened, dialled;
	int file, stream, listener, status, on = 1;
	struct stat about;

	if (count != 5)
		errx(2, "usage: echo_back PROTOCOL LISTEN DIAL FILE");
	protocol = protocol_named(words[1]);
	listened = parse(words[2]);
	dialled = parse(words[3]);
	file = must(open(words[4], O_RDONLY));
	must(fstat(file, &about));

	stream = must(socket(dialled.any.sa_family, SOCK_STREAM, protocol->number));
	must(setns(must(open("/run/netns/far", O_RDONLY)), CLONE_NEWNET));
	listener = must(socket(listened.any.sa_family, SOCK_STREAM, protocol->number));
	must(setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)));
	must(bind(listener, &listened.any, sizeof(listened)));
	must(listen(listener, 1));
	must(connect(stream, &dialled.any, sizeof(dialled)));
	start_tls(stream, protocol);

	if (!must(fork())) {
		stream = must(accept(listener, NULL, NULL));
		start_tls(stream, protocol);
		copy(stream, stream, about.st_size);
		return 0;
	}
	if (!must(fork())) {
		for (off_t at = 0; at < about.st_size;)
			must(sendfile(stream, file, &at, CHUNK));
		return 0;
	}
	copy(stream, STDOUT_FILENO, about.st_size);
	while (wait(&status) > 0)
		if (status)
			return 1;
	return 0;
}
