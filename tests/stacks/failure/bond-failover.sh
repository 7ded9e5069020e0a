# A bond's active link drops in the middle of a transfer.
bond 'mode active-backup primary first'
reach 10.0.0.2
tc qdisc add dev bond root tbf rate 4mbit burst 16k latency 1s
echoed 10.0.0.2 &
eventually test -s /tmp/echoed
ip link set first down
wait $!
eventually holds /sys/class/net/bond/bonding/active_slave second
