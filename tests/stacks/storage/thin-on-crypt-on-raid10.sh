# Four layers below the file systems, as an installer would stack them.
ram_disks 18
array --level 10 --raid-devices 4 --chunk 64 --assume-clean /dev/ram0 /dev/ram1 /dev/ram2 /dev/ram3
table secret "0 $(sectors /dev/md0) crypt aes-xts-plain64 $(hex_key 256) 0 /dev/md0 0"
table metadata '0 4096 linear /dev/mapper/secret 0'
table blocks '0 57344 linear /dev/mapper/secret 4096'
quiet dd if=/dev/zero of=/dev/mapper/metadata bs=4k count=1 conv=fsync
thin_pool /dev/mapper/metadata /dev/mapper/blocks
dmsetup message pool 0 'create_thin 0'
thin_volume volume 0
file_systems /dev/mapper/volume
