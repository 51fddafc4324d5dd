#!/bin/bash
# IPoIB's connected mode and partitions. Card 0 has Linux's IPoIB and OpenSM, and card 1 `mlx host`.
set -euo pipefail
# shellcheck source=xtask/guest/stations.sh
. stations.sh

export OSM_CACHE_DIR=/tmp OSM_TMP_DIR=/tmp
cd /tmp
near() { "$@"; }
passed() { echo "ok: $* ($SECONDS s)"; }
has_carrier() { [[ $(cat "/sys/class/net/$1/carrier") == 1 ]]; }
holds() { grep -qx "$1" "/sys/bus/pci/devices/$CARD0/infiniband/"*/ports/1/pkeys/*; }
statistic() { cat "/sys/class/net/$1/statistics/$2"; }
# The fragments that Linux has made or received.
fragments() { nstat -asz IpFragCreates IpReasmReqds Ip6FragCreates Ip6ReasmReqds | awk '{ sum += $2 } END { print sum }'; }
connections() { rdma resource show qp type RC state RTS | grep -c ib_ipoib || true; }

# write_partitions MEMBERS: those of partition 2.
write_partitions() {
    printf '%s\n' 'Default=0x7fff, ipoib : ALL=full ;' "Storage=0x2, ipoib, mtu=5, sl=1 : $1 ;" >partitions.conf
}

# start_host OPTION...
start_host() {
    : >said
    mlx --device "$CARD1" host "$@" >said 2>&1 &
    host=$!
    # The host's link address may differ from the last one's.
    ip neighbour flush all
}
await_host() { (eventually grep -q "$1" said) || fail "mlx host: $(cat said)"; }
stop_host() {
    kill -TERM "$host"
    wait "$host" || fail "mlx host: $(cat said)"
    cat said >>"$OUT/host.log"
}

# streams INTERFACE ADDRESS MTU: the longest ping and TCP pass each way, in pieces that no datagram holds.
streams() {
    local address=$2 headers=28 cut way
    [[ $2 != *:* ]] || address="[$2]" headers=48
    local -A bytes packets
    pings near "$2" -s $(($3 - headers)) -M 'do'
    cut=$(fragments)
    for way in rx tx; do
        bytes[$way]=$(statistic "$1" "${way}_bytes") packets[$way]=$(statistic "$1" "${way}_packets")
    done
    echoes "$address"
    for way in rx tx; do
        local mean=$((($(statistic "$1" "${way}_bytes") - bytes[$way]) / ($(statistic "$1" "${way}_packets") - packets[$way])))
        ((mean > 4096)) || fail "$1's $way packets have only $mean bytes on average"
    done
    [[ $(fragments) == "$cut" ]] || fail "TCP's packets were cut into fragments"
    (($(connections) >= 2)) || fail "Linux has no connection each way: $(rdma resource show qp)"
}

dmesg --clear
give_to_vfio "$CARD1"
head -c 1M /dev/urandom >payload
modprobe -a mlx5_core mlx5_ib ib_umad ib_ipoib
eventually interface_of "$CARD0"
ip link set "$(interface_of "$CARD0")" name near
write_partitions SELF=full
opensm --Pconfig partitions.conf --sweep 2 --log_file "$OUT/opensm.log" >/dev/null &
opensm=$!
# Linux warns of an interface that is up before its key is there.
eventually holds 0x8002
ip -batch - <<END
link set near type ipoib mode connected
link add link near name near2 type ipoib pkey 0x8002 mode connected
address add 192.0.2.1/24 dev near
address add 10.0.2.1/24 dev near2
link set near mtu 65520 up
link set near2 mtu 65520 up
END
eventually has_carrier near
eventually has_carrier near2

start_host --ip 192.0.2.2/24 --connected
await_host ready
streams near 192.0.2.2 65520
passed "TCP passes each way in connected mode"
# This ends both connections.
ip link set near down
ip link set near up
eventually has_carrier near
streams near 192.0.2.2 65520
passed "both sides connect again after Linux's interface was down"
stop_host

start_host --ip 10.0.2.2/24 --connected --partition 0x8002
await_host waiting
! ping -c 2 -W 1 10.0.2.2 >/dev/null || fail "a port outside the partition answers"
write_partitions 'ALL=limited, SELF=full'
kill -HUP "$opensm"
await_host ready
streams near2 10.0.2.2 65520
passed "the same on a second partition, once the host has become a limited member"
stop_host

# An IPv6 address would not have outlasted its interface's being down.
ip address add 2001:db8::1/64 dev near2 nodad
start_host --ip 2001:db8::2/64 --connected --partition 0x2 --mtu 30000
await_host ready
streams near2 2001:db8::2 30000
passed "the same with IPv6, and a smaller MTU than Linux's"
stop_host

start_host --ip 10.0.2.2/24 --partition 0x8002
await_host ready
pings near 10.0.2.2 -s 4064 -M 'do'
head -c 100K /dev/urandom >payload
echoes 10.0.2.2
passed "Linux falls back to datagrams, at the partition's MTU"
stop_host

kill -TERM "$opensm"
wait "$opensm"
check_log 'will cause multicast packet drops'
