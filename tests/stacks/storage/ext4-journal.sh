# The journal's thread commits from near the top of its stack, in each of the three data modes.
ram_disks
for mode in ordered journal writeback; do round_trip ext4 /dev/ram0 -o data=$mode; done
