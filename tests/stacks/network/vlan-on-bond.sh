# Two VLAN tags on a round-robin bond.
bond 'mode balance-rr'
both 'link add outer link bond type vlan proto 802.1ad id 5' 'link set outer up' \
	'link add inner link outer type vlan id 6'
addresses inner 1
carries 1
