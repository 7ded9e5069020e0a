# Load what udev would for the CPU and the devices. A driver brings more devices, hence the rounds.
mkdir -p /srv /var/lib/nfs/v4recovery /run/lock /run/netns /run/cryptsetup /run/rpcbind
for bus in cpu pci virtio; do
	modprobe -qab $(sed -n 's/^MODALIAS=//p' /sys/bus/$bus/devices/*/uevent | sort -u) || true
done
modprobe -a sd_mod configfs
mount -t configfs configfs /sys/kernel/config
mount -t cgroup2 cgroup2 /sys/fs/cgroup
echo +memory >/sys/fs/cgroup/cgroup.subtree_control
mkdir /sys/fs/cgroup/scenario
echo _rpc:x:100:0::/run/rpcbind:/bin/false >>/etc/passwd
