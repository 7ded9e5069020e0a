# The far end is in a routing domain of its own.
wire
far ip -batch - <<END
link add domain type vrf table 10
link set domain up
link set wire master domain
END
far sysctl -qw net.ipv4.tcp_l3mdev_accept=1
reach 10.0.0.2
echoed 0.0.0.0 tcp 10.0.0.2
