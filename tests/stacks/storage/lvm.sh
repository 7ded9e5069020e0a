# A logical volume is grown under its mount, has a snapshot taken, and is mirrored.
ram_disks 48
lvm() {
	local command="$1"
	shift
	quiet command lvm "$command" --config 'activation { udev_sync=0 udev_rules=0 monitoring=0 }
		devices { obtain_device_list_from_udev=0 filter=["a|/dev/ram|", "r|.*|"] }
		backup { backup=0 archive=0 }' "$@"
}
modprobe -a dm_snapshot dm_raid raid1
lvm vgcreate -s 1M group /dev/ram0 /dev/ram1
lvm lvcreate -n volume -L 12M group
write_fs ext4 /dev/group/volume
mount -t ext4 /dev/group/volume /mnt
lvm lvextend -L 20M group/volume
quiet resize2fs /dev/group/volume
lvm lvcreate -s -n before -L 4M group/volume
umount /mnt
read_fs ext4 /dev/group/before
lvm lvremove -y group/before
lvm lvconvert -y --type raid1 -m 1 group/volume
read_fs ext4 /dev/group/volume
lvm vgchange -an group
