# Packets are lost, damaged, doubled and reordered below ESP.
wire
ipsec esp transport 10.0.0 "replay-window 32 aead rfc4106(gcm(aes)) 0x$(hex_key 160) 128"
tc qdisc add dev wire root netem delay 1ms loss 2% corrupt 2% duplicate 2% reorder 5%
through_ipsec 10.0.0.2
far grep -qE 'XfrmInState(Proto|Seq)Error\s+[1-9]' /proc/net/xfrm_stat
