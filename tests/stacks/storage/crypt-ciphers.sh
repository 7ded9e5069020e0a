# Other ciphers and ways of queueing, each with the ciphertext that it gives.
ram_disks
try() {
	table secret "0 4096 crypt $1 $(hex_key 256) 0 /dev/ram0 0 ${2:-}"
	store /dev/mapper/secret
	intact /dev/mapper/secret
	echo "$1 $(checksum /dev/ram0)"
	dmsetup remove secret
}
try aes-cbc-essiv:sha256
try aes-xts-plain64 '3 no_read_workqueue no_write_workqueue sector_size:4096'
try serpent-xts-plain64
try twofish-xts-plain64
try xchacha12,aes-adiantum-plain64
