# What a write cache has flushed is on the origin.
ram_disks
table cached '0 49152 writecache s /dev/ram0 /dev/ram1 4096 0'
round_trip ext4 /dev/mapper/cached
dmsetup message cached 0 flush
dmsetup remove cached
read_fs ext4 /dev/ram0
