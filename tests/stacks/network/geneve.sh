# Geneve over IPv6.
wire
both 'link add tunnel type geneve id 7 remote fd00::%'
addresses tunnel 1
carries 1
