# cryptsetup, which uses the kernel's keyring and its crypto sockets.
ram_disks 40
echo passphrase >/tmp/key
quiet cryptsetup luksFormat -q --pbkdf pbkdf2 --pbkdf-force-iterations 1000 \
	--luks2-keyslots-size 1M --key-file /tmp/key /dev/ram0
cryptsetup open --key-file /tmp/key /dev/ram0 secret
write_fs ext4 /dev/mapper/secret
cryptsetup close secret
fails cryptsetup open --key-file /etc/passwd /dev/ram0 secret
cryptsetup open --key-file /tmp/key /dev/ram0 secret
read_fs ext4 /dev/mapper/secret
