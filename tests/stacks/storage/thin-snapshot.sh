# A thin snapshot of a mounted file system keeps what the origin then discards.
ram_disks 32
thin_pool /dev/ram0 /dev/ram1
dmsetup message pool 0 'create_thin 0'
thin_volume volume 0
write_fs ext4 /dev/mapper/volume
mount -t ext4 /dev/mapper/volume /mnt
dmsetup suspend volume
dmsetup message pool 0 'create_snap 1 0'
dmsetup resume volume
rm /mnt/file
sync
quiet fstrim /mnt
umount /mnt
thin_volume snapshot 1
read_fs ext4 /dev/mapper/snapshot
check_fs ext4 /dev/mapper/volume
