# GRE with keys and checksums, over both versions of IP.
wire
both 'link add four type gre local 10.0.0.@ remote 10.0.0.% key 7 csum' \
	'link add six type ip6gretap local fd00::@ remote fd00::% key 8'
addresses four 1
addresses six 2
carries 1
carries 2
