# The older tables, with an IP set.
wire
ipset create friends hash:net
ipset add friends 10.0.0.0/24
far iptables-legacy-restore <<END
*filter
-A INPUT -p icmp -j REJECT
-A INPUT -m conntrack --ctstate NEW -m recent --set -m comment --comment noted
COMMIT
END
iptables-nft -A INPUT -p tcp -m set --match-set friends src -m multiport --sports 7000,7001 -j ACCEPT
iptables-nft -A INPUT -p tcp -j DROP
echoed 10.0.0.2
fails ping -c 1 -W 1 10.0.0.2
iptables-nft -F
eventually ipset destroy friends
