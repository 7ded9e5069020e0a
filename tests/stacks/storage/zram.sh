# The file systems on zram, and then each of its main compressors.
modprobe zram
echo 64M >/sys/block/zram0/disksize
file_systems /dev/zram0 f2fs
for algorithm in lz4 zstd; do
	eventually sh -c 'echo 1 >/sys/block/zram0/reset'
	echo $algorithm >/sys/block/zram0/comp_algorithm
	echo 4M >/sys/block/zram0/disksize
	store /dev/zram0
	intact /dev/zram0
done
