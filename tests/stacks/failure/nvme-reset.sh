# A drive's controller and a fabric's are reset under their mounts.
ram_disks
nvme_over_tcp
for number in 0 1; do
	make_fs ext4 /dev/nvme${number}n1
	mount -t ext4 /dev/nvme${number}n1 /mnt
	populate /mnt
	echo 1 >/sys/class/nvme/nvme$number/reset_controller
	umount /mnt
	read_fs ext4 /dev/nvme${number}n1
done
