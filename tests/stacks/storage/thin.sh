# The file systems on a thin volume.
ram_disks 32
thin_pool /dev/ram0 /dev/ram1
dmsetup message pool 0 'create_thin 0'
thin_volume volume 0
file_systems /dev/mapper/volume exfat
dmsetup remove volume pool
quiet thin_check /dev/ram0
