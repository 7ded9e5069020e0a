# zram fills buffers that xfs has allocated.
modprobe zram
echo 24M >/sys/block/zram0/disksize
round_trip xfs /dev/zram0
