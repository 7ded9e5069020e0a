# The server restarts under a mount, and the client recovers its open file.
nfs_server ext4
mount.nfs 127.0.0.1:/ /mnt -o vers=4.2,timeo=10
populate /mnt
exec 3>>/mnt/log
echo before >&3
sync
rpc.nfsd 0
nfs_threads
echo after >&3
exec 3>&-
forget
cat /srv/log
verify /mnt
