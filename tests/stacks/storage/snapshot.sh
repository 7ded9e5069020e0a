# The file systems on a snapshot, which is then merged into its origin.
ram_disks 32
table snapshot '0 49152 snapshot /dev/ram0 /dev/ram1 P 32'
file_systems /dev/mapper/snapshot
dmsetup remove snapshot
table merged '0 49152 snapshot-merge /dev/ram0 /dev/ram1 P 32'
is_merged() { dmsetup status merged | awk -F '[ /]' '{ exit $4 != $6 }'; }
eventually is_merged
dmsetup remove merged
read_fs btrfs /dev/ram0
