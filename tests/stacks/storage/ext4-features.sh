# Quotas, extended attributes, inline data, fast commits and a freeze.
ram_disks
quiet mkfs.ext4 -qF -I 256 -O quota,inline_data,fast_commit /dev/ram0
mount -t ext4 -o usrquota /dev/ram0 /mnt
populate /mnt
chown 1000 /mnt/file
setfattr -n user.note -v kept /mnt/file
fallocate -l 2M /mnt/reserved
fsfreeze --freeze /mnt
fsfreeze --unfreeze /mnt
forget
getfattr --only-values -n user.note /mnt/file
umount /mnt
read_fs ext4 /dev/ram0
