# The file systems on NVMe over TCP, with digests. The host copies from sockets into their buffers.
ram_disks
nvme_over_tcp ,hdr_digest,data_digest
file_systems "$disk"
