# TCP over IPv4 and IPv6, with two other congestion controls.
wire
carries 0
for control in bbr htcp; do
	ip route replace 10.0.0.2 dev wire congctl $control
	echoed 10.0.0.2
done
quiet ss -tan
