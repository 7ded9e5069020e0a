# AES-NI fills dm-crypt's buffers. The disk must get the very ciphertext that it gets on stock.
ram_disks
table secret "0 4096 crypt aes-xts-plain64 $(hex_key 256) 0 /dev/ram0 0"
grep -q 'xts.*aesni' /proc/crypto
store /dev/mapper/secret
intact /dev/mapper/secret
checksum /dev/ram0
