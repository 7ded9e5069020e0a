# NFS 3, from ext4.
nfs_server ext4
mount.nfs 127.0.0.1:/srv /mnt -o vers=3,nolock
populate /mnt
forget
verify /mnt
verify /srv
