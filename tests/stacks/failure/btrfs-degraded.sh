# A btrfs mirror is mounted without one disk, which is then replaced.
ram_disks 128
quiet mkfs.btrfs -qfK --mixed -d raid1 -m raid1 /dev/ram0 /dev/ram1
mount -t btrfs -o device=/dev/ram1 /dev/ram0 /mnt
populate /mnt
umount /mnt
quiet dd if=/dev/zero of=/dev/ram0 bs=128k count=1 conv=fsync
quiet btrfs device scan --forget
mount -t btrfs -o degraded /dev/ram1 /mnt
verify /mnt
quiet btrfs replace start -BfK 1 /dev/ram2 /mnt
umount /mnt
read_fs btrfs /dev/ram2
