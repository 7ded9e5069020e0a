# The file systems on a virtio disk, under BFQ.
echo bfq >/sys/block/vda/queue/scheduler
file_systems /dev/vda exfat
