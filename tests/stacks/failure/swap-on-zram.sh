# A control group that is over its limit swaps to zram.
modprobe zram
echo 64M >/sys/block/zram0/disksize
swaps_to /dev/zram0
