# Errors pass up through dm-crypt, and what was stored before them is kept.
ram_disks
table disk '0 4096 linear /dev/ram0 0'
table secret "0 4096 crypt aes-xts-plain64 $(hex_key 256) 0 /dev/mapper/disk 0"
store /dev/mapper/secret
retable disk '0 4096 flakey /dev/ram0 0 0 1000'
fails dd if=/dev/zero of=/dev/mapper/secret bs=64k count=4 oflag=direct
fails intact /dev/mapper/secret
retable disk '0 4096 linear /dev/ram0 0'
intact /dev/mapper/secret
