# A medium error, and a command that times out and is aborted.
scsi_debug
settings=/sys/bus/pseudo/drivers/scsi_debug
store "$disk"
echo 2 >$settings/opts
fails dd if="$disk" of=/dev/null bs=512 skip=$((0x1234)) count=1 iflag=direct
echo 1 >"/sys/block/${disk#/dev/}/device/timeout"
echo 4 >$settings/opts
echo 10 >$settings/every_nth
dd if="$disk" bs=64k count=16 iflag=direct | cmp - /data
echo 0 >$settings/opts
fails holds "/sys/block/${disk#/dev/}/device/iotmo_cnt" 0x0
