#!/bin/sh
# The guest's first process. It waits for the agent, and so reaps orphans meanwhile.
export PATH=/bundle:/usr/local/bin:/usr/bin:/usr/sbin:/bin:/sbin HOME=/root
/bin/busybox --install -s /bin
mount -t devtmpfs devtmpfs /dev
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t debugfs debugfs /sys/kernel/debug
mount -t tracefs tracefs /sys/kernel/tracing
mount -t securityfs securityfs /sys/kernel/security
# Otherwise `ip netns exec` would keep its copy of a file system that has been unmounted.
mount --make-rshared /
ip link set lo up
cd /root && agent
poweroff -f
