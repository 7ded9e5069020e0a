# Reclaim writes through dm-crypt, which must allocate in order to free.
ram_disks 64
table secret "0 131072 crypt aes-xts-plain64 $(hex_key 256) 0 /dev/ram0 0"
swaps_to /dev/mapper/secret
