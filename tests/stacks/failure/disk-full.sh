# Each file system is filled, and works again once there is room.
ram_disks 18
for type in ext4 xfs btrfs vfat; do
	write_fs $type /dev/ram0
	mount -t $type /dev/ram0 /mnt
	fails dd if=/dev/zero of=/mnt/ballast bs=1M conv=fsync 2>/tmp/said
	grep -o 'No space left' /tmp/said
	rm /mnt/ballast
	sync
	store /mnt/after
	intact /mnt/after
	umount /mnt
	read_fs $type /dev/ram0
done
