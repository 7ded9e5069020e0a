# Stripes of which one is slow, so that requests complete out of order.
ram_disks
table slow '0 24576 delay /dev/ram0 0 2'
table striped '0 49152 striped 2 32 /dev/mapper/slow 0 /dev/ram1 0'
round_trip xfs /dev/mapper/striped
