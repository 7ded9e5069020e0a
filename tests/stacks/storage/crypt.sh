# The file systems on dm-crypt over AES-NI.
ram_disks
table secret "0 49152 crypt aes-xts-plain64 $(hex_key 512) 0 /dev/ram0 0"
file_systems /dev/mapper/secret vfat
