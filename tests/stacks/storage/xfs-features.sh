# Shared extents, holes, mapped writes and quotas.
ram_disks
make_fs xfs /dev/ram0
mount -t xfs -o uquota /dev/ram0 /mnt
populate /mnt
quiet xfs_io -f -c 'reflink /mnt/file' -c 'pwrite 8k 20k' -c 'fpunch 64k 64k' \
	-c 'mmap 0 1m' -c 'mwrite 200k 8k' -c fsync /mnt/clone
forget
checksum /mnt/clone
umount /mnt
read_fs xfs /dev/ram0
