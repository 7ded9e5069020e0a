# MACsec, with AES-GCM.
cable wire
both 'link set wire address 02:00:00:00:00:0@ up' 'link add secret link wire type macsec encrypt on' \
	"macsec add secret tx sa 0 pn 1 on key 0@ $(hex_key 128)" \
	'macsec add secret rx port 1 address 02:00:00:00:00:0%' \
	"macsec add secret rx port 1 address 02:00:00:00:00:0% sa 0 pn 1 on key 0% $(hex_key 128)"
addresses secret 1
carries 1
