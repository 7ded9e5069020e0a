# The file systems on a SATA disk. libata answers some SCSI commands into the caller's buffer.
disk=$(disk_of '/sys/bus/pci/drivers/ahci/0*/ata*/host*/target*/*:0/block/*')
echo 1 >"/sys/block/${disk#/dev/}/device/rescan"
file_systems "$disk"
