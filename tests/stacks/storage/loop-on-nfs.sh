# The file systems in a file that NFS serves from btrfs, as a virtual machine's disk is.
nfs_server btrfs 96
mount.nfs 127.0.0.1:/ /mnt -o vers=4.1
truncate -s 20M /mnt/image
modprobe loop
losetup /dev/loop0 /mnt/image
umount -l /mnt
file_systems /dev/loop0
losetup -d /dev/loop0
eventually fails grep -q . /proc/fs/nfsd/clients/*/states
