# The whole machine is short of memory, so the shrinkers run while a stack works.
ram_disks 32
wire
thin_pool /dev/ram0 /dev/ram1
dmsetup message pool 0 'create_thin 0'
thin_volume volume 0
make_fs xfs /dev/mapper/volume
mount -t xfs /dev/mapper/volume /mnt
make_fs ext4 /dev/vda
mount -t ext4 /dev/vda /srv
mkdir /mnt/ballast
mount -t tmpfs -o size=100% none /mnt/ballast
fallocate -l "$(awk '/MemAvailable/ { print $2 - 16384 }' /proc/meminfo)k" /mnt/ballast/file
reclaimed() { grep -E '^pgsteal_(kswapd|direct)' /proc/vmstat; }
before=$(reclaimed)
quiet dd if=/dev/zero of=/srv/churn bs=1M count=48 &
populate /mnt
echoed 10.0.0.2
wait $!
[ "$(reclaimed)" != "$before" ]
umount /mnt/ballast /mnt /srv
read_fs xfs /dev/mapper/volume
check_fs ext4 /dev/vda
