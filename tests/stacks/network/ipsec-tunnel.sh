# ESP in tunnel mode, with a cipher and a hash that authenc joins.
wire
both 'address add 10.1.0.@/24 dev wire'
ipsec esp tunnel 10.1.0 "enc cbc(aes) 0x$(hex_key 128) auth-trunc hmac(sha256) 0x$(hex_key 256) 128"
through_ipsec 10.1.0.2
