# dm-integrity turns silent damage into a read error, which RAID1 repairs from the other disk.
ram_disks 6
for number in 0 1; do
	quiet integritysetup format -q /dev/ram$number
	integritysetup open /dev/ram$number checked$number
done
array --level 1 --metadata 1.0 --raid-devices 2 --assume-clean /dev/mapper/checked[01]
store /dev/md0
quiet mdadm --stop /dev/md0
integritysetup close checked0
damage /dev/ram0 200
integritysetup open /dev/ram0 checked0
fails intact /dev/mapper/checked0
quiet mdadm --assemble /dev/md0 /dev/mapper/checked[01]
tell_array sync_action repair
in_sync
intact /dev/md0
intact /dev/mapper/checked0
