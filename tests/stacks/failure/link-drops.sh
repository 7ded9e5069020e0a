# A card goes down and comes back in the middle of a transfer by kTLS.
cards virtio_net
modprobe tls
reach 10.0.0.2
tc qdisc add dev "$card" root tbf rate 4mbit burst 16k latency 1s
echoed 10.0.0.2 tls-aes &
eventually test -s /tmp/echoed
ip link set "$card" down
sleep 0.5
ip link set "$card" up
tc qdisc delete dev "$card" root
wait $!
