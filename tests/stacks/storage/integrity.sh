# The file systems on dm-integrity, with its journal.
ram_disks 22
quiet integritysetup format -q --sector-size 4096 /dev/ram0
integritysetup open /dev/ram0 checked
file_systems /dev/mapper/checked
