# dm-verity refuses a damaged block, and corrects it when it has error-correcting codes.
ram_disks 2
store /dev/ram0
quiet veritysetup format --fec-device /dev/ram2 --root-hash-file /tmp/root /dev/ram0 /dev/ram1
damage /dev/ram0 20
veritysetup open --root-hash-file /tmp/root /dev/ram0 plain /dev/ram1
fails intact /dev/mapper/plain
veritysetup close plain
veritysetup open --fec-device /dev/ram2 --root-hash-file /tmp/root /dev/ram0 corrected /dev/ram1
intact /dev/mapper/corrected
