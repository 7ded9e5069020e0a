# ESP in transport mode, with AES-GCM.
wire
ipsec esp transport 10.0.0 "aead rfc4106(gcm(aes)) 0x$(hex_key 160) 128"
through_ipsec 10.0.0.2
