# The two kinds of link that containers get.
wire
cable second
both 'link add mac link wire type macvlan mode bridge' 'link set second up' \
	'link add shared link second type ipvlan mode l2'
addresses mac 1
addresses shared 2
carries 1
carries 2
