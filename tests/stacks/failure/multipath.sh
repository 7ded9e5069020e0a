# One of two paths to a SCSI disk goes offline under a mount.
scsi_debug add_host=2
set -- /sys/bus/pseudo/drivers/scsi_debug/adapter1/host*/target*/*:0
other=$(disk_of "$1/block/*")
eventually test -b "$other"
table paths "0 49152 multipath 0 0 2 1 service-time 0 1 0 $other round-robin 0 1 0 $disk"
make_fs ext4 /dev/mapper/paths
mount -t ext4 /dev/mapper/paths /mnt
echo offline >"$1/state"
populate /mnt
umount /mnt
read_fs ext4 /dev/mapper/paths
dmsetup status paths | grep -c ' F '
echo running >"$1/state"
