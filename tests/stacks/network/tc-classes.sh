# Classes, classifiers and actions, with incoming traffic shaped on an ifb.
wire
ip link add shaper up type ifb
tc -batch - <<END
qdisc add dev wire root handle 1: htb default 2
class add dev wire parent 1: classid 1:1 htb rate 200mbit quantum 1500
class add dev wire parent 1: classid 1:2 htb rate 100mbit quantum 1500
filter add dev wire parent 1: protocol ip u32 match ip dport 7000 0xffff flowid 1:1
qdisc add dev wire clsact
filter add dev wire egress protocol ip flower ip_proto tcp action pedit ex munge ip ttl set 9 pipe action csum ip
filter add dev wire ingress matchall action mirred egress redirect dev shaper
qdisc add dev shaper root fq_codel
END
carries 0
tc -s class show dev wire classid 1:1 | grep -q 'Sent [1-9]'
