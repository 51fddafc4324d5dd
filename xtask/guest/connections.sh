#!/bin/bash
# The connection manager on card 1, through VFIO, against rdma_cm on card 0. Neither side is told of a neighbour.
set -euo pipefail
# shellcheck source=xtask/guest/stations.sh
. stations.sh
# shellcheck source=xtask/guest/remote-ping.sh
. remote-ping.sh

# forget: each check starts with Linux knowing no neighbour.
forget() { ip neighbour flush dev port; }

# greet PROGRAM OURS THEIRS [OPTION...]: `hello` is the server once, and that program once.
greet() {
    local ours=(timeout 180 hello "$CARD1" --ip "$2" --connections 3 "${@:4}") theirs=(timeout 180 "$1" -c 3)
    forget
    "${ours[@]}" >/tmp/server 2>&1 &
    (eventually grep -q listening /tmp/server) || fail "hello: $(cat /tmp/server)"
    { "${theirs[@]}" -s "$2" >/tmp/client 2>&1 && wait $! && grep -q 'transfers complete' /tmp/client; } ||
        fail "$1 to $2: $(cat /tmp/client /tmp/server)"
    echo "ok: $1 reaches $2"

    forget
    "${theirs[@]}" -b "$3" >/tmp/server 2>&1 &
    eventually listens_for_rdma env
    { "${ours[@]}" --connect "$3" && wait $! && grep -q 'transfers complete' /tmp/server; } ||
        fail "hello to $1 at $3: $(cat /tmp/server)"
    echo "ok: hello reaches $1 at $3"
}

# is_refused REASON WORDS COMMAND...: the client hears it long before its 16 tries of 4 s are over, and the listener
# says why. Each has a listener of its own, since that waits only a minute for a client.
is_refused() {
    local status=0
    forget
    timeout 180 remote-ping "$CARD1" --ip 192.0.2.2 >/tmp/server 2>&1 &
    eventually grep -q listening /tmp/server
    eventually grep -q 1 /sys/class/net/port/carrier
    timeout 30 "${@:3}" >/tmp/client 2>&1 || status=$?
    grep -q "$1" /tmp/client || fail "${*:3} ended with $status, and without '$1': $(cat /tmp/client /tmp/server)"
    eventually grep -q "$2" /tmp/server
    kill $!
    wait $! || true
    echo "ok: ${*:3} hears it: $(grep refused /tmp/server)"
}

refusals() {
    is_refused 'REJECTED, error 8' 'nothing listens' rping -c -a 192.0.2.2 -p 1
    is_refused 'UNREACHABLE, error: 1' 'nothing listens' udaddy -s 192.0.2.2
    ip link set port mtu 9000
    is_refused 'REJECTED, error 26' "its path MTU is 4096, and this side's at most 1024" rping -c -a 192.0.2.2
    ip link set port mtu 1500
}

dmesg --clear
give_to_vfio "$CARD1"
modprobe -a mlx5_core mlx5_ib rdma_ucm
eventually interface_of "$CARD0"
ip link set "$(interface_of "$CARD0")" name port
ip -batch - <<END
link set lo up
address add 192.0.2.1/24 dev port
address add 2001:db8::1/64 dev port nodad
link set port up
END
eventually ls "/sys/bus/pci/devices/$CARD0/infiniband_verbs"

remote_pings 192.0.2.2 192.0.2.1
remote_pings 2001:db8::2 2001:db8::1
greet ucmatose 192.0.2.2 192.0.2.1
greet udaddy 192.0.2.2 192.0.2.1 --datagrams
refusals

# Linux plays a router too: with this, it answers ARP only for the address on the link.
echo 2 >/proc/sys/net/ipv4/conf/all/arp_ignore
ip address add 198.51.100.1/24 dev port
forget
timeout 180 rping -s -V -C 10 -a 198.51.100.1 >/tmp/server 2>&1 &
eventually listens_for_rdma env
refused 'Unreachable' remote-ping "$CARD1" --ip 192.0.2.2 --connect 198.51.100.1
{ timeout 180 remote-ping "$CARD1" --ip 192.0.2.2 --connect 198.51.100.1 --gateway 192.0.2.1 && wait $!; } ||
    fail "remote-ping through a gateway: $(cat /tmp/server)"
echo "ok: remote-ping connects through a gateway"

[[ -z $(ip neighbour show nud permanent) ]] || fail "Linux has a static neighbour"
check_log ''
