# A stateful firewall with sets and both kinds of NAT, and fragments for conntrack to join.
wire
nft -f - <<END
table inet wall {
	set seen { type ipv4_addr; flags dynamic, timeout; timeout 1h; }
	set open { type ipv4_addr . inet_service; flags interval; elements = { 10.0.0.0/24 . 7000-7010 }; }
	chain redirected { type nat hook output priority -100; ip daddr 10.0.0.9 dnat to 10.0.0.2; }
	chain leaving { type nat hook postrouting priority 100; oifname wire masquerade random; }
	chain input {
		type filter hook input priority 0; policy drop;
		ip saddr . tcp sport @open ct state established add @seen { ip saddr } accept
		meta l4proto { icmp, icmpv6 } limit rate 1000/second accept
	}
}
END
echoed 10.0.0.2 tcp 10.0.0.9
quiet ping -c 1 -s 5000 10.0.0.2
conntrack -L -p tcp -d 10.0.0.9 | grep -c 'src=10.0.0.2'
nft list set inet wall seen | grep -c 10.0.0.2
