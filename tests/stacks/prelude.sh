# What every scenario can use. A scenario runs under `sh -e`, and what it prints must be the same in
# every run, so `quiet` hides what is not. /data is 1 MiB, of which half can be compressed.
export DM_DISABLE_UDEV=1 MDADM_NO_UDEV=1 LVM_SUPPRESS_FD_WARNINGS=1

quiet() { "$@" >&2; }
# `sh -e` would go on after a `!`.
fails() { if "$@" >&2; then echo "succeeded, but should not have: $*" >&2; return 1; fi; }
eventually() {
	for _ in $(seq 300); do
		if "$@" >&2; then return; fi
		sleep 0.2
	done
	echo "never succeeded: $*" >&2
	return 1
}
holds() { [ "$(cat "$1")" = "$2" ]; }

# Storage

# /dev/ram0 to /dev/ram5, empty, of so many MiB each.
ram_disks() { modprobe brd rd_nr=6 rd_size=$((${1:-24} * 1024)); }
sectors() { blockdev --getsz "$1"; }
table() { dmsetup create "$1" --table "$2"; dmsetup mknodes; }
retable() { dmsetup reload "$1" --table "$2"; dmsetup resume "$1"; }
hex_key() { sha512sum /data | cut -c "1-$(($1 / 4))"; }
array() { quiet mdadm --create /dev/md0 --run "$@"; }
# md says "busy" while its thread looks whether there is work, as after each change.
tell_array() { eventually sh -c "echo $2 >/sys/block/md0/md/$1"; }
in_sync() { eventually holds /sys/block/md0/md/sync_action idle; }
rebuilt() { eventually holds /sys/block/md0/md/degraded 0; in_sync; }
# The block device that sysfs has below a folder.
disk_of() { eventually sh -c "ls -d $1" && echo "/dev/$(basename $1)"; }

forget() { sync; echo 3 >/proc/sys/vm/drop_caches; }
store() { quiet dd if=/data of="$1" bs=64k conv=fsync,notrunc; forget; }
first_mib() { dd if="$1" bs=64k count=16 iflag=fullblock 2>/dev/null; }
intact() { first_mib "$1" | cmp - /data; }
checksum() { first_mib "$1" | md5sum; }
damage() { quiet dd if=/dev/urandom of="$1" bs=4k seek="$2" count=1 conv=fsync,notrunc; forget; }

make_fs() {
	case $1 in
	ext4) quiet mkfs.ext4 -qF -b 4096 -E nodiscard "$2" ;;
	# mkfs.xfs makes less than 300 MB only for those who set fstests' variables.
	xfs) TEST_DIR=1 TEST_DEV=1 QA_CHECK_FS=1 quiet mkfs.xfs -qfK -d agcount=1 "$2" ;;
	btrfs) quiet mkfs.btrfs -qfK --mixed "$2" ;;
	f2fs) quiet mkfs.f2fs -qf -t 0 "$2" ;;
	vfat) quiet mkfs.vfat -I "$2" ;;
	exfat) quiet mkfs.exfat "$2" ;;
	esac
}
check_fs() {
	case $1 in
	ext4) quiet e2fsck -fn "$2" ;;
	xfs) quiet xfs_repair -n -P -o bhash=64,force_geometry "$2" ;;
	btrfs) quiet btrfs check --check-data-csum "$2" ;;
	f2fs) quiet fsck.f2fs --dry-run -f "$2" ;;
	vfat) quiet fsck.vfat -n "$2" ;;
	exfat) quiet fsck.exfat -n "$2" ;;
	esac
}
# Buffered, direct and small writes, a rename, a truncation and a removal.
populate() {
	local number
	mkdir "$1/folder"
	for number in 1 2 3 4 5 6 7 8 9 10 11 12; do echo "file $number" >"$1/folder/$number"; done
	quiet dd if=/data of="$1/draft" bs=100k conv=fsync
	quiet dd if=/data of="$1/direct" bs=64k count=4 oflag=direct
	mv "$1/draft" "$1/file"
	truncate -s 70000 "$1/direct"
	rm "$1/folder/7"
}
verify() {
	cmp "$1/file" /data
	cat "$1/direct" "$1"/folder/* | md5sum
}
# Each takes a type and a device, and then options for mount.
write_fs() { make_fs "$1" "$2"; mount -t "$@" /mnt; populate /mnt; umount /mnt; }
read_fs() { forget; mount -t "$@" /mnt; verify /mnt; umount /mnt; check_fs "$1" "$2"; }
round_trip() { write_fs "$@"; read_fs "$@"; }
# The three main file systems in turn on a device, and then any others that are named.
file_systems() {
	local device="$1" type
	shift
	for type in ext4 xfs btrfs "$@"; do
		echo "$type"
		round_trip "$type" "$device"
	done
}

thin_pool() { table pool "0 $(sectors "$2") thin-pool $1 $2 128 0 ${3:-}"; }
thin_volume() { table "$1" "0 49152 thin /dev/mapper/pool $2"; }

# Have 16 MiB pushed out to this device, and read them back.
swaps_to() {
	quiet mkswap "$1"
	swapon "$1"
	# Under memory.max, a stock kernel too kills the writer if the pages are slow to go out.
	echo 8M >/sys/fs/cgroup/scenario/memory.high
	mount -t tmpfs none /mnt
	for _ in $(seq 16); do cat /data; done >/mnt/file
	awk 'NR == 2 { exit $4 < 4096 }' /proc/swaps
	md5sum /mnt/file
}

nfs_threads() {
	rpc.nfsd --grace-time 10 --lease-time 10 2
	echo Y >/proc/fs/nfsd/v4_end_grace
}
# Export /srv, an empty file system: nfs_server TYPE [MIB]
nfs_server() {
	ram_disks "${2:-}"
	make_fs "$1" /dev/ram0
	mount -t "$1" /dev/ram0 /srv
	modprobe nfsd
	mount -t nfsd nfsd /proc/fs/nfsd
	: >/var/lib/nfs/etab
	rpcbind
	exportfs -i -o rw,fsid=0,no_root_squash,no_subtree_check,insecure '*:/srv'
	rpc.mountd
	nfs_threads
}

# Export /dev/ram0 over NVMe/TCP, connect to it, and set $disk.
nvme_over_tcp() {
	local target=/sys/kernel/config/nvmet
	modprobe -a nvmet_tcp nvme_tcp
	mkdir $target/subsystems/stack $target/subsystems/stack/namespaces/1 $target/ports/1
	echo 1 >$target/subsystems/stack/attr_allow_any_host
	printf /dev/ram0 >$target/subsystems/stack/namespaces/1/device_path
	echo 1 >$target/subsystems/stack/namespaces/1/enable
	echo tcp >$target/ports/1/addr_trtype
	echo ipv4 >$target/ports/1/addr_adrfam
	echo 127.0.0.1 >$target/ports/1/addr_traddr
	echo 4420 >$target/ports/1/addr_trsvcid
	ln -s $target/subsystems/stack $target/ports/1/subsystems/stack
	echo "transport=tcp,traddr=127.0.0.1,trsvcid=4420,nqn=stack,keep_alive_tmo=120$1" >/dev/nvme-fabrics
	disk=/dev/nvme1n1
	eventually test -b $disk
}

# Load scsi_debug with these parameters, and set $disk.
scsi_debug() {
	modprobe scsi_debug dev_size_mb=24 delay=0 "$@"
	disk=$(disk_of '/sys/bus/pseudo/drivers/scsi_debug/adapter0/host*/target*/*:0/block/*')
	eventually test -b "$disk"
}

# Network. The near end is the first namespace, as on a server, and the far end has its own.

# Given a bare name, busybox would run its own applet.
far() {
	local program="$(command -v "$1")"
	shift
	nsenter -n/run/netns/far "$program" "$@"
}
# Run `ip` commands at both ends. In them, @ is this end's number, 1 or 2, and % the other's.
both() {
	printf '%s\n' "$@" | tr @% 12 | ip -batch -
	printf '%s\n' "$@" | tr @% 21 | far ip -batch -
}
# A link that has this name at both ends. Names that end in 0 are left to the kernel's own links.
cable() {
	[ -e /run/netns/far ] || ip netns add far
	ip link add "$1" type veth peer name "$1" netns far
}
addressing() {
	printf '%s\n' "address add 10.$2.0.@/24 dev $1" "address add fd0$2::@/64 dev $1 nodad" "link set $1 up"
}
# Give a link 10.N.0.1 and fd0N::1 at the near end, and .2 and ::2 at the far one: addresses LINK N
addresses() { both "$(addressing "$@")"; }
wire() { cable wire; addresses wire 0; }
# Like `wire`, with the two cards of this driver. Sets $card to the near one.
cards() {
	set -- $(ls -d /sys/bus/*/drivers/"$1"/*/net/* | sed 's,.*/,,')
	card=$1
	ip netns add far
	ip link set "$2" netns far
	addressing "$1" 0 | tr @ 1 | ip -batch -
	addressing "$2" 0 | tr @ 2 | far ip -batch -
}
# Like `wire`, with a bond of two links that has these settings.
bond() {
	cable first
	cable second
	both "link add bond type bond miimon 100 $1" 'link set first master bond' 'link set second master bond'
	addresses bond 0
}
reach() { eventually ping -c 1 -W 1 "$1"; }
# Send /data to the far end and back: echoed ADDRESS [PROTOCOL [ADDRESS THAT IS DIALLED]]
echoed() {
	echo_back "${2:-tcp}" "$1" "${3:-$1}" /data >/tmp/echoed
	cmp /tmp/echoed /data
	echo "${2:-tcp} to $1"
}
carries() { reach "10.$1.0.2"; echoed "10.$1.0.2"; reach "fd0$1::2"; echoed "fd0$1::2"; }
# Both directions' states and policies: ipsec PROTOCOL MODE NETWORK ALGORITHMS
ipsec() {
	local there="src 10.0.0.@ dst 10.0.0.% proto $1" back="src 10.0.0.% dst 10.0.0.@ proto $1"
	both "xfrm state add $there spi 0x10@ mode $2 $4" \
		"xfrm state add $back spi 0x10% mode $2 $4" \
		"xfrm policy add src $3.@ dst $3.% dir out tmpl $there mode $2" \
		"xfrm policy add src $3.% dst $3.@ dir in tmpl $back mode $2"
}
through_ipsec() {
	reach "$1"
	echoed "$1"
	ip -s xfrm state | grep -cE '^\s+[0-9]{7,}\(bytes\)'
}
