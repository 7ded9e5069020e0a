# A snapshot overflows and becomes invalid, at no cost to its origin.
ram_disks
table store '0 512 linear /dev/ram1 0'
table snapshot '0 49152 snapshot /dev/ram0 /dev/mapper/store P 8'
table origin '0 49152 snapshot-origin /dev/ram0'
store /dev/mapper/origin
dmsetup status snapshot
intact /dev/mapper/origin
