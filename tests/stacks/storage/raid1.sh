# The file systems on RAID1 with a bitmap, and then a scrub.
ram_disks
array --level 1 --metadata 1.2 --raid-devices 2 --bitmap internal --assume-clean /dev/ram0 /dev/ram1
file_systems /dev/md0 vfat
tell_array sync_action check
in_sync
