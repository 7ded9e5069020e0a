# The two other stream protocols.
wire
modprobe sctp
echoed 10.0.0.2 sctp
echoed 10.0.0.2 mptcp
