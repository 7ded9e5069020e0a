# A mirror loses a disk under its mount, is rebuilt, and then loses the other.
ram_disks 20
array --level 1 --metadata 1.2 --raid-devices 2 --assume-clean /dev/ram0 /dev/ram1
make_fs xfs /dev/md0
mount -t xfs /dev/md0 /mnt
quiet mdadm /dev/md0 --fail /dev/ram0
populate /mnt
quiet mdadm /dev/md0 --add /dev/ram2
rebuilt
quiet mdadm /dev/md0 --fail /dev/ram1
umount /mnt
read_fs xfs /dev/md0
