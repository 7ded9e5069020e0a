# Once a disk has failed, RAID5 computes the pool's metadata into dm-bufio's buffers.
ram_disks
array --level 5 --raid-devices 3 --chunk 64 --size 4M /dev/ram0 /dev/ram1 /dev/ram2
in_sync
thin_pool /dev/md0 /dev/ram3
dmsetup message pool 0 'create_thin 0'
thin_volume volume 0
store /dev/mapper/volume
dmsetup remove volume pool
quiet mdadm /dev/md0 --fail /dev/ram0
forget
thin_pool /dev/md0 /dev/ram3
thin_volume volume 0
intact /dev/mapper/volume
dmsetup remove volume pool
quiet thin_check /dev/md0
