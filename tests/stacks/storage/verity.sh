# Read-only file systems on dm-verity.
ram_disks 20
for type in ext4 xfs btrfs; do
	write_fs $type /dev/ram0
	quiet veritysetup format --hash sha1 --root-hash-file /tmp/root /dev/ram0 /dev/ram1
	veritysetup open --root-hash-file /tmp/root /dev/ram0 verified /dev/ram1
	read_fs $type /dev/mapper/verified -o ro
	veritysetup close verified
done
