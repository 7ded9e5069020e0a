# The file systems on RAID0.
ram_disks 14
array --level 0 --raid-devices 2 --chunk 64 /dev/ram0 /dev/ram1
file_systems /dev/md0
