# A compressed image on a loop device.
mkdir /tmp/image
cp /data /tmp/image/file
quiet mkfs.erofs -zlz4 /tmp/packed /tmp/image
modprobe loop
losetup /dev/loop0 /tmp/packed
mount -t erofs -o ro /dev/loop0 /mnt
intact /mnt/file
