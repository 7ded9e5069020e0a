# A file system in user space, whose work the kernel's ext4 then reads.
ram_disks
[ -e /dev/fuse ] || modprobe fuse
make_fs ext4 /dev/ram0
quiet fuse2fs -f /dev/ram0 /mnt &
eventually grep -q ' /mnt ' /proc/mounts
populate /mnt
forget
verify /mnt
umount /mnt
wait $!
read_fs ext4 /dev/ram0
