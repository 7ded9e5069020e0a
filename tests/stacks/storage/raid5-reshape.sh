# RAID5 grows by a disk.
ram_disks 8
array --level 5 --raid-devices 3 --chunk 16 --assume-clean /dev/ram0 /dev/ram1 /dev/ram2
write_fs ext4 /dev/md0
quiet mdadm /dev/md0 --add /dev/ram3
echo 4 >/sys/block/md0/md/raid_disks
echo reshape >/sys/block/md0/md/sync_action
eventually holds /sys/block/md0/md/reshape_position none
read_fs ext4 /dev/md0
