# The file systems on RAID5, whose parity a scrub then finds right.
ram_disks 14
array --level 5 --raid-devices 3 --chunk 16 --assume-clean /dev/ram0 /dev/ram1 /dev/ram2
file_systems /dev/md0
tell_array sync_action check
in_sync
holds /sys/block/md0/md/mismatch_cnt 0
