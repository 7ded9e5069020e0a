# Work for a whole Debian system, most of it done by systemd's own services.
echo ':memo:E::memo::/bin/cat:' >/run/memo.conf
/usr/lib/systemd/systemd-binfmt /run/memo.conf
echo 'the interpreter ran' >/run/short.memo
chmod +x /run/short.memo
mount -o remount,exec /run
/run/short.memo

mkdir -p /run/systemd/network
cd /run/systemd/network
printf '%s\n' '[NetDev]' Name=bond Kind=bond '[Bond]' Mode=active-backup >bond.netdev
printf '%s\n' '[NetDev]' Name=tagged Kind=vlan '[VLAN]' Id=5 >tagged.netdev
printf '%s\n' '[Match]' Name=eth0 '[Network]' Bond=bond >eth0.network
printf '%s\n' '[Match]' Name=bond '[Network]' VLAN=tagged LinkLocalAddressing=no >bond.network
printf '%s\n' '[Match]' Name=tagged '[Network]' Address=10.0.0.1/24 LinkLocalAddressing=no \
	'[FairQueueing]' >tagged.network
ip netns add far
ip link set eth1 netns far
printf '%s\n' 'link set eth1 up' 'link add tagged up link eth1 type vlan id 5' \
	'address add 10.0.0.2/24 dev tagged' | ip -n far -batch -
systemctl start systemd-networkd
/usr/lib/systemd/systemd-networkd-wait-online --interface tagged:routable --timeout 600

# A file goes from the root file system, through the cards, to FAT on a loop device.
cd /root
rm -f key key.pub
ssh-keygen -q -t ed25519 -N '' -f key
systemd-run --quiet --unit receiver -p Type=notify -p RuntimeDirectory=sshd \
	/usr/sbin/sshd -D -o AuthorizedKeysFile=/root/key.pub -o UsePAM=no -o LoginGraceTime=0
systemd-mount --quiet --type vfat /root/fat /mnt
ip netns exec far ssh -q -i key -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null \
	10.0.0.1 'cat >/mnt/python' </usr/bin/python3
sync
echo 3 >/proc/sys/vm/drop_caches
cmp /mnt/python /usr/bin/python3
rm /mnt/python
systemd-mount --quiet --umount /mnt

modprobe zram
echo 64M >/sys/block/zram0/disksize
mkswap /dev/zram0 >&2
swapon /dev/zram0
systemd-run --quiet -p Type=oneshot -p StandardOutput=file:/run/sum \
	-p DynamicUser=yes -p PrivateNetwork=yes -p MemoryMax=16M \
	python3 -c 'import zlib; print(zlib.crc32(bytes(range(256)) * 100_000))'
cat /run/sum
swapoff /dev/zram0
