# A pool runs out of blocks, and is then grown.
ram_disks
table pool '0 4096 thin-pool /dev/ram0 /dev/ram1 128 0 1 error_if_no_space'
dmsetup message pool 0 'create_thin 0'
thin_volume volume 0
store /dev/mapper/volume
fails dd if=/dev/zero of=/dev/mapper/volume bs=1M seek=1 count=4 oflag=direct
dmsetup status pool | grep -o out_of_data_space
retable pool '0 49152 thin-pool /dev/ram0 /dev/ram1 128 0 1 error_if_no_space'
quiet dd if=/dev/zero of=/dev/mapper/volume bs=1M seek=1 count=4 oflag=direct
intact /dev/mapper/volume
dmsetup remove volume pool
quiet thin_check /dev/ram0
