# Each of the common queueing disciplines.
wire
for qdisc in fq fq_codel fq_pie cake sfq prio 'tbf rate 200mbit burst 128k latency 1s'; do
	tc qdisc replace dev wire root $qdisc
	echoed 10.0.0.2
done
