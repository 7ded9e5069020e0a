# TLS in the kernel, sent with sendfile.
wire
modprobe tls
echoed 10.0.0.2 tls-aes
echoed 10.0.0.2 tls-chacha
grep Error /proc/net/tls_stat
