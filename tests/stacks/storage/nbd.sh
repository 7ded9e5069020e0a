# A network block device, whose driver receives into the file system's buffers.
modprobe nbd
truncate -s 24M /tmp/image
quiet nbd-server -C /dev/null 127.0.0.1:10809 /tmp/image
eventually nbd-client 127.0.0.1 10809 /dev/nbd0
round_trip xfs /dev/nbd0
quiet nbd-client -d /dev/nbd0
