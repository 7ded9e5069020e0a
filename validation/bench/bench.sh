#!/bin/sh
# Kofferdam's benchmarks. `kofferdam bench` runs this in guests, and --kit writes it out with all
# that it needs. On a machine with PKS, as root, while protection is off:
#
#     ./run BUNDLE >times.jsonl
#
# times the stock kernel, applies the bundle, times that, and reverts. It works in a temporary
# folder and in network namespaces of its own. These are joined by a veth pair, unless CARDS names
# two unused network cards that are wired to each other.
set -eu
kit=$(cd "$(dirname "$0")" && pwd)
for folder in "$kit"/programs/*; do PATH=$folder:$PATH; done
PATH=$PATH:/usr/sbin:/sbin
work= servers= loop= applied= absent=
client="ip netns exec kofferdam-client" server="ip netns exec kofferdam-server"

mount_image() {
	type=$1
	mkdir "$work/$type"
	truncate -s "$2" "$work/$type.image"
	shift 2
	"mkfs.$type" "$@" "$work/$type.image" >/dev/null
	mount -t "$type" -o loop "$work/$type.image" "$work/$type"
}

set_up_vfat() { mount_image vfat 128M; }
set_up_xfs() { mount_image xfs 320M; }
set_up_ext4() { mount_image ext4 128M -b 4096 -E lazy_itable_init=0,lazy_journal_init=0; }

set_up_crypt() {
	truncate -s 16M "$work/crypt.disk"
	loop=$(losetup -f)
	losetup "$loop" "$work/crypt.disk"
	dmsetup create kofferdam-bench --noudevsync \
		--table "0 32768 crypt aes-xts-plain64 $(printf %032d%032d 1 2) 0 $loop 0"
	dmsetup mknodes kofferdam-bench
}

# This stage and set_up_e1000e run only in a guest, on devices that are there for them.
set_up_nvme() {
	for try in $(seq 100); do [ -e /dev/nvme0n1 ] || sleep 0.1; done
	[ -b /dev/nvme0n1 ]
}

set_up_loopback() {
	ip netns add kofferdam-alone
	ip -n kofferdam-alone link set lo up
}

join() {
	ip netns add "kofferdam-$1"
	ip link set "$2" netns "kofferdam-$1"
	ip -n "kofferdam-$1" address add "2001:db8::$3/64" dev "$2" nodad
	bring_up "$1" "$2" "192.0.2.$3"
	ip -n "kofferdam-$1" link set lo up
}

# The server filters what it sends and what it receives.
set_up_network() {
	[ -n "${CARDS:-}" ] || ip link add kofferdam0 type veth peer name kofferdam1
	set -- ${CARDS:-kofferdam0 kofferdam1}
	join client "$1" 1
	join server "$2" 2
	$server nft -f - <<-RULES
		table inet filter {
			set closed { type inet_service; elements = { 7, 23, 111 } }
			chain input {
				type filter hook input priority 0;
				meta l4proto { tcp, udp } th dport @closed drop
			}
			chain output {
				type filter hook output priority 0;
				tcp dport 25 drop
			}
		}
	RULES
}

# bring_up SIDE INTERFACE ADDRESS
bring_up() {
	ip -n "kofferdam-$1" link set "$2" addrgenmode none
	ip -n "kofferdam-$1" address add "$3/24" dev "$2"
	ip -n "kofferdam-$1" link set "$2" up
}

set_up_e1000e() {
	set -- $(ls /sys/bus/pci/drivers/e1000e/*/net | grep ^eth)
	ip link set "$1" netns kofferdam-client
	ip link set "$2" netns kofferdam-server
	bring_up client "$1" 198.51.100.1
	bring_up server "$2" 198.51.100.2
}

# tunnel_end SIDE NUMBER OTHER_NUMBER
tunnel_end() {
	ip -n "kofferdam-$1" link add tunnel type wireguard
	ip netns exec "kofferdam-$1" wg set tunnel listen-port 51820 private-key "$work/key$2" \
		peer "$(wg pubkey <"$work/key$3")" allowed-ips "203.0.113.$3/32" endpoint "192.0.2.$3:51820"
	bring_up "$1" tunnel "203.0.113.$2"
}

set_up_wireguard() {
	for number in 1 2; do (umask 077 && wg genkey >"$work/key$number"); done
	tunnel_end client 1 2
	tunnel_end server 2 1
}

serve() {
	port=$1
	shift
	$server measure urgently "$@" >"$work/$1.log" 2>&1 &
	servers="$servers $!"
	for try in $(seq 100); do
		! $server grep -q ":$(printf %04X "$port") 0*:0000 0A" /proc/net/tcp || return 0
		sleep 0.1
	done
	cat "$work/$1.log" >&2
	return 1
}

set_up_nginx() {
	head -c 102400 /dev/urandom >"$work/vfat/page"
	cat >"$work/nginx.conf" <<-SETTINGS
		daemon off; master_process off; user root root; pid $work/nginx.pid;
		events { }
		http {
			access_log off; sendfile on;
			client_body_temp_path $work; proxy_temp_path $work; fastcgi_temp_path $work;
			uwsgi_temp_path $work; scgi_temp_path $work;
			server { listen 80; listen [::]:80; root $work/vfat; }
		}
	SETTINGS
	serve 80 nginx -e stderr -c "$work/nginx.conf"
}

set_up_redis() {
	serve 6379 redis-server --protected-mode no --save '' --appendonly yes --dir "$work/vfat"
}

tear_down() {
	[ -n "$work" ] || return 0
	[ -z "$servers" ] || { kill $servers; wait $servers; } || true
	for name in alone client server; do ip netns delete "kofferdam-$name" 2>/dev/null || true; done
	for image in "$work"/*.image; do [ ! -e "$image" ] || umount "${image%.image}" || true; done
	[ -z "$loop" ] || { dmsetup remove --noudevsync kofferdam-bench; losetup -d "$loop"; } || true
	rm -rf "$work"
	work= servers= loop=
}

# window NAME COUNT COMMAND: the command finds its count in $n.
window() {
	n=$(($2 * scale))
	rm -f "$work"/*/log
	[ "$scale" != 1 ] || sync
	nanoseconds=$(eval "$3" 2>"$work/errors") || { tail -n 5 "$work/errors" >&2; exit 1; }
	printf '{"pass": "%s", "benchmark": "%s", "count": %d, "nanoseconds": %d}\n' \
		"$pass" "$1" "$n" "$nanoseconds"
}

# benchmark NAME SMALL LARGE COMMAND. The first window only warms up. The difference between the
# others leaves out what starting costs.
benchmark() {
	echo "$pass: $1" >&2
	window "$1" "$(($2 ? $2 : 1))" "$4"
	for round in $(seq "$rounds"); do
		window "$1" "$2" "$4"
		window "$1" "$3" "$4"
	done
}

run_pass() {
	pass=$1
	work=$(mktemp -d)
	. "$kit/plan"
	tear_down
}

# A namespace holds its modules for a while after it is deleted. One that stays is attached.
unload() {
	for try in $absent; do
		sleep 0.5
		for name in $absent; do rmmod "$name" 2>/dev/null || true; done
	done
}

finish() {
	tear_down
	[ -z "$applied" ] || { unload; "$ctl" revert >&2; }
}
trap finish EXIT
trap 'exit 130' HUP INT TERM

# In a guest: one pass, of whatever is in force.
if [ "${1:-}" = --pass ]; then
	scale=1 rounds=$3
	export SETTLE_SECONDS=12
	run_pass "$2"
	exit
fi

[ $# = 1 ] && [ -x "$1/kofferdam-ctl" ] || { echo "usage: $0 BUNDLE >times.jsonl" >&2; exit 2; }
ctl=$1/kofferdam-ctl scale=${SCALE:-20} rounds=${ROUNDS:-5}
"$ctl" check >&2
if [ -e /proc/kofferdam ]; then
	echo "the gatekeeper is loaded, so this is no stock kernel; revert first" >&2
	exit 1
fi
printf '{"format": 1, "bundle": "%s", "cpu": "%s", "virtual": %s}\n' \
	"$(sha256sum <"$1/manifest.json" | cut -c1-64)" \
	"$(sed -n 's/^model name.*: //p' /proc/cpuinfo | head -n 1 | tr -cd '[:alnum:] ()@.+-')" \
	"$(grep -qw hypervisor /proc/cpuinfo && echo true || echo false)"
for name in $(cat "$kit/isolated"); do [ -e "/sys/module/$name" ] || absent="$absent $name"; done
run_pass stock
unload
applied=yes
"$ctl" apply >&2
for name in $absent; do "$ctl" load "$name" >&2; done
run_pass retrofit
"$ctl" status --json
