# A writer is killed for want of memory, and its file system stays sound.
ram_disks
write_fs ext4 /dev/ram0
mount -t ext4 /dev/ram0 /mnt
mkdir /sys/fs/cgroup/small
echo 8M >/sys/fs/cgroup/small/memory.max
fails sh -c 'echo 0 >/sys/fs/cgroup/small/cgroup.procs; exec dd if=/dev/zero of=/mnt/large bs=32M count=1'
grep '^oom_kill ' /sys/fs/cgroup/small/memory.events
rmdir /sys/fs/cgroup/small
umount /mnt
read_fs ext4 /dev/ram0
