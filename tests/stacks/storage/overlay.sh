# A container's root: overlayfs, which overrides credentials, with squashfs below and xfs above.
ram_disks
mkdir /tmp/image /tmp/lower
cp /data /tmp/image/old
echo gone >/tmp/image/removed
quiet mksquashfs /tmp/image /tmp/squashed -comp zstd -Xcompression-level 1 -no-progress -mem 64M
quiet dd if=/tmp/squashed of=/dev/ram1
make_fs xfs /dev/ram0
mount -t xfs /dev/ram0 /srv
mkdir /srv/lower /srv/upper /srv/work
mount -t squashfs -o ro /dev/ram1 /srv/lower
mount -t overlay -o lowerdir=/srv/lower,upperdir=/srv/upper,workdir=/srv/work none /mnt
populate /mnt
chmod 600 /mnt/old
rm /mnt/removed
forget
verify /mnt
intact /srv/upper/old
ls /mnt
umount /mnt /srv/lower /srv
check_fs xfs /dev/ram0
