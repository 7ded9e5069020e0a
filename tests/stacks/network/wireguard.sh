# WireGuard, which encrypts in workers with the SIMD libraries.
wire
both 'link add tunnel type wireguard'
umask 077
wg genkey >/tmp/1
wg genkey >/tmp/2
peer() { echo "peer $(wg pubkey </tmp/$1) endpoint 10.0.0.$1:51820 allowed-ips 0.0.0.0/0,::/0"; }
wg set tunnel listen-port 51820 private-key /tmp/1 $(peer 2)
far wg set tunnel listen-port 51820 private-key /tmp/2 $(peer 1)
addresses tunnel 1
carries 1
