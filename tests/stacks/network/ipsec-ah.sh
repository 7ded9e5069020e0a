# The authentication header.
wire
ipsec ah transport 10.0.0 "auth-trunc hmac(sha1) 0x$(hex_key 160) 96"
through_ipsec 10.0.0.2
