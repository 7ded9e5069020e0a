# RAID5 grows by a disk.
ram_disks 8
array --level 5 --raid-devices 3 --chunk 16 --assume-clean /dev/ram0 /dev/ram1 /dev/ram2
write_fs ext4 /dev/md0
quiet mdadm /dev/md0 --add /dev/ram3
tell_array raid_disks 4
tell_array sync_action reshape
eventually holds /sys/block/md0/md/reshape_position none
read_fs ext4 /dev/md0
