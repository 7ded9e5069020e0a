# A load balancer's virtual address.
wire
ip address add 10.0.0.9/32 dev wire
modprobe ip_vs
ipvsadm -A -t 10.0.0.9:7000 -s wrr
ipvsadm -a -t 10.0.0.9:7000 -r 10.0.0.2:7000 -m
echoed 10.0.0.2 tcp 10.0.0.9
ipvsadm -C
