# Compression, a snapshot, send and receive, a balance and a scrub.
ram_disks 256
quiet mkfs.btrfs -qfK --csum xxhash /dev/ram0
mount -t btrfs /dev/ram0 /mnt
for algorithm in zstd lzo zlib; do
	mount -o remount,compress-force=$algorithm /mnt
	store /mnt/$algorithm
done
quiet btrfs subvolume snapshot -r /mnt /mnt/snapshot
mkdir /mnt/copy
btrfs -q send /mnt/snapshot | btrfs -q receive /mnt/copy
quiet btrfs balance start -d /mnt
quiet btrfs scrub start -B /mnt
forget
for algorithm in zstd lzo zlib; do intact /mnt/copy/snapshot/$algorithm; done
umount /mnt
check_fs btrfs /dev/ram0
