# An 802.3ad bond of two links.
bond 'mode 802.3ad lacp_rate fast xmit_hash_policy layer3+4'
carries 0
