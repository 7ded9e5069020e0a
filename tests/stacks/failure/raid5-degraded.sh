# The file systems on RAID5 that lacks a disk, which is then rebuilt.
ram_disks 14
array --level 5 --raid-devices 3 --chunk 16 /dev/ram0 missing /dev/ram2
file_systems /dev/md0
quiet mdadm /dev/md0 --add /dev/ram1
rebuilt
quiet mdadm /dev/md0 --fail /dev/ram0
read_fs btrfs /dev/md0
