# VXLAN below a bridge.
wire
both 'link add tunnel type vxlan id 7 remote 10.0.0.% dstport 4789 dev wire' \
	'link add switch type bridge' 'link set tunnel master switch up'
addresses switch 1
carries 1
