# Authenticated encryption: dm-crypt hands its tags to dm-integrity.
ram_disks 8
table tags '0 4096 integrity /dev/ram0 0 28 J 0'
table secret "0 4096 crypt capi:gcm(aes)-random $(hex_key 256) 0 /dev/mapper/tags 0 1 integrity:28:aead"
quiet dd if=/data of=/dev/mapper/secret bs=64k oflag=direct conv=fsync
dd if=/dev/mapper/secret bs=64k count=16 iflag=direct | cmp - /data
