# A write-back cache, whose metadata must be sound afterwards.
ram_disks
table cached '0 49152 cache /dev/ram0 /dev/ram1 /dev/ram2 128 1 writeback smq 0'
round_trip xfs /dev/mapper/cached
dmsetup remove cached
quiet cache_check /dev/ram0
