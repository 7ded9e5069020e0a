# A bridge that filters VLANs, and shows its traffic to netfilter.
modprobe br_netfilter
cable wire
both 'link add switch type bridge vlan_filtering 1' 'link set wire master switch up'
addresses switch 0
nft -f - <<END
table bridge watch {
	chain input { type filter hook input priority 0; ct state established counter; }
}
END
carries 0
nft list table bridge watch | grep -q 'packets [1-9]'
