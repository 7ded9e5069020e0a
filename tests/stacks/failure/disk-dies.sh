# Each file system loses its disk while it writes, and replays its log when the disk is back.
ram_disks
working='0 49152 linear /dev/ram0 0'
table disk "$working"
for type in ext4 xfs btrfs; do
	make_fs $type /dev/mapper/disk
	mount -t $type /dev/mapper/disk /mnt
	populate /mnt
	sync
	dmsetup suspend --nolockfs disk
	retable disk '0 49152 error'
	fails dd if=/data of=/mnt/lost bs=64k conv=fsync
	umount /mnt
	retable disk "$working"
	read_fs $type /dev/mapper/disk
done
