# IPIP inside UDP, and IPv6 in IPv4.
wire
modprobe fou
both 'fou add port 5555 ipproto 4' \
	'link add four type ipip local 10.0.0.@ remote 10.0.0.% encap fou encap-sport auto encap-dport 5555' \
	'link add six type sit local 10.0.0.@ remote 10.0.0.%'
addresses four 1
addresses six 2
reach 10.1.0.2
echoed 10.1.0.2
reach fd02::2
echoed fd02::2
both 'fou del port 5555'
