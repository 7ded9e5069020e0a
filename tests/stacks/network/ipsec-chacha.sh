# ESP with ChaCha20-Poly1305, around VXLAN.
wire
ipsec esp transport 10.0.0 "aead rfc7539esp(chacha20,poly1305) 0x$(hex_key 288) 128"
both 'link add tunnel mtu 1300 type vxlan id 7 remote 10.0.0.% dstport 4789'
addresses tunnel 1
through_ipsec 10.1.0.2
