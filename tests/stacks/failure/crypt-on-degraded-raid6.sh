# RAID6 recovers from two lost disks, below dm-crypt and xfs.
ram_disks 10
array --level 6 --raid-devices 5 --chunk 16 --assume-clean /dev/ram[0-4]
table secret "0 $(sectors /dev/md0) crypt aes-xts-plain64 $(hex_key 256) 0 /dev/md0 0"
write_fs xfs /dev/mapper/secret
quiet mdadm /dev/md0 --fail /dev/ram0 /dev/ram2
read_fs xfs /dev/mapper/secret
