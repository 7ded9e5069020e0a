# The file systems on a SCSI disk that copies by scatterlist, and checks protection information.
scsi_debug dif=1 dix=1
file_systems "$disk"
