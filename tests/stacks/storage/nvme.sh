# The file systems on an NVMe drive.
eventually test -b /dev/nvme0n1
file_systems /dev/nvme0n1 f2fs
