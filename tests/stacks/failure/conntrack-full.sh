# A full table drops new connections, until it is flushed.
wire
nft 'table ip wall { chain output { type filter hook output priority 0; ct state new counter; }; }'
limit=/proc/sys/net/netfilter/nf_conntrack_max
usual=$(cat $limit)
conntrack -F
for port in 1 2; do
	conntrack -I -p tcp -s 10.0.0.1 -d 10.0.0.2 --sport $port --dport 1 --state ESTABLISHED -u ASSURED -t 600
done
echo 1 >$limit
fails ping -c 1 -W 1 10.0.0.2
echo "$usual" >$limit
conntrack -F
echoed 10.0.0.2
