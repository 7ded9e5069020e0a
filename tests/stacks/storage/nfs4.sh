# NFS 4.2, from xfs, with a lock and an extended attribute.
nfs_server xfs
mount.nfs 127.0.0.1:/ /mnt -o vers=4.2
populate /mnt
flock /mnt/file setfattr -n user.note -v kept /mnt/file
forget
verify /mnt
verify /srv
getfattr --only-values -n user.note /srv/file
