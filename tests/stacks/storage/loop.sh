# The file systems in a file on xfs.
ram_disks 64
make_fs xfs /dev/ram0
mount -t xfs /dev/ram0 /srv
truncate -s 24M /srv/image
modprobe loop
losetup /dev/loop0 /srv/image
file_systems /dev/loop0 vfat
losetup -d /dev/loop0
eventually umount /srv
check_fs xfs /dev/ram0
