# The file systems on a SCSI disk, under Kyber.
disk=$(disk_of '/sys/bus/virtio/drivers/virtio_scsi/virtio*/host*/target*/*:0/block/*')
echo kyber >"/sys/block/${disk#/dev/}/queue/scheduler"
file_systems "$disk" vfat
