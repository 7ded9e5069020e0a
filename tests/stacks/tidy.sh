# Undo whatever a scenario has set up, so that the next can have the same guest.
loaded() { [ -d "/sys/module/$1" ]; }
unmount() {
	for place in $(awk -v below="^($1)" '$2 ~ below { print $2 }' /proc/mounts | tac); do
		eventually umount "$place"
	done
}

echo max >/sys/fs/cgroup/scenario/memory.high
unmount '/mnt|/proc/sys/fs/binfmt_misc'
for swap in $(awk 'NR > 1 { print $1 }' /proc/swaps); do swapoff "$swap"; done
if [ -e /proc/fs/nfsd/threads ]; then
	holds /proc/fs/nfsd/threads 0 || rpc.nfsd 0
	exportfs -uaf
fi
echo 1 >/sys/fs/cgroup/scenario/cgroup.kill
unmount '/srv|/proc/fs/nfsd'

# Either kind of device can lie on the other.
unstack() {
	if loaded dm_mod; then dmsetup remove_all; dmsetup mknodes; fi
	if [ -e /sys/block/md0 ]; then mdadm --stop /dev/md0; fi
	! ls -d /sys/block/dm-* 2>/dev/null && [ ! -e /sys/block/md0/md/dev-* ]
}
eventually unstack
for loop in /sys/block/loop*/loop; do
	[ ! -e "$loop" ] || losetup -d "/dev/$(basename "${loop%/loop}")"
done
target=/sys/kernel/config/nvmet
if [ -e $target/ports/1 ]; then
	echo 1 >/sys/class/nvme/nvme1/delete_controller
	rm $target/ports/1/subsystems/stack
	rmdir $target/ports/1 $target/subsystems/stack/namespaces/1 $target/subsystems/stack
fi
for module in scsi_debug zram brd; do
	if loaded $module; then eventually rmmod $module; fi
done

if [ -e /run/netns/far ]; then
	for card in $(far ls /proc/sys/net/ipv4/conf | grep '^eth'); do far ip link set "$card" netns 1; done
	for path in /sys/class/net/*/; do
		link=$(basename "$path")
		case $link in
		lo | *0 | eth?) ;;
		*) [ ! -e "$path" ] || ip link delete "$link" ;;
		esac
	done
	for card in eth0 eth1 eth2 eth3; do
		printf '%s\n' "link set $card down" "address flush $card"
	done | ip -batch -
	ip netns delete far
	if loaded nf_tables; then nft flush ruleset; fi
	if loaded xfrm_user; then ip xfrm state flush; ip xfrm policy flush; fi
	if loaded nf_conntrack_netlink; then conntrack -F; fi
	echo 0 >/proc/sys/net/ipv4/ip_forward
fi
rm -rf /tmp/*
