#!/bin/bash
# A subnet of three cx4-ib cards on the modelled switch, first under OpenSM and then under ours.
#
# Card 0 has Linux's mlx5_ib, IPoIB and OpenSM. Card 1 has `mlx host` or remote-ping, and card 2 `mlx sm`.
set -euo pipefail
# shellcheck source=xtask/guest/stations.sh
. stations.sh
# shellcheck source=xtask/guest/remote-ping.sh
. remote-ping.sh

export OSM_CACHE_DIR=/tmp OSM_TMP_DIR=/tmp
near() { "$@"; }
passed() { echo "ok: $* ($SECONDS s)"; }
has_carrier() { [[ $(cat /sys/class/net/near/carrier) == 1 ]]; }
is_master() { [[ $(sminfo) == *"priority $1 state 3"* ]]; }

# says PATTERN COMMAND...
says() { [[ $("${@:2}") =~ $1 ]] || fail "${*:2} does not say '$1': $("${@:2}" 2>&1)"; }

load_linux() {
    modprobe -a mlx5_core mlx5_ib ib_umad ib_ipoib rdma_ucm
    eventually interface_of "$CARD0"
    ip link set "$(interface_of "$CARD0")" name near
    ip -batch - <<END
address add 192.0.2.1/24 dev near
address add 2001:db8::1/64 dev near nodad
link set near up
END
}

# start_opensm PRIORITY, start_ours PRIORITY
start_opensm() {
    opensm --config /tmp/opensm.conf --priority "$1" --sweep 2 --log_file "$OUT/opensm.log" >/dev/null &
    opensm=$!
}
start_ours() {
    mlx --device "$CARD2" sm --priority "$1" --sweep 2 --lanes 4 >>"$OUT/sm.log" 2>&1 &
    ours=$!
}

# with_host CIDR COMMAND...
with_host() {
    : >/tmp/host
    mlx --device "$CARD1" host --ip "$1" >/tmp/host 2>&1 &
    local host=$!
    (eventually grep -q ready /tmp/host) || fail "mlx host: $(cat /tmp/host)"
    # The host's queue pair may have another number than the last one's.
    ip neighbour flush dev near
    "${@:2}"
    kill -TERM "$host"
    wait "$host" || fail "mlx host: $(cat /tmp/host)"
}

over_ipv4() {
    pings near 192.0.2.2 -s 2016 -M 'do'
    echoes 192.0.2.2
    # The host is on the switch's second port.
    local lid
    lid=$(smpquery -D portinfo 0,1,2 | sed -n 's/^Lid:\.*//p')
    says 'LinkState:\.*Active' smpquery portinfo "$lid"
    says 'PortXmitPkts:\.*[1-9]' perfquery "$lid" 1
    # This table takes several packets.
    says '(NodeRecord dump.*){3}' saquery NR
}

over_ipv6() {
    pings near 2001:db8::2
    echoes '[2001:db8::2]'
}

works_under() {
    eventually has_carrier
    with_host 192.0.2.2/24 over_ipv4
    with_host 2001:db8::2/64 over_ipv6
    passed "under $1, ping and TCP pass between Linux's IPoIB and mlx host"
    ip neighbour flush dev near
    remote_pings 192.0.2.2 192.0.2.1
}

# becomes_master PRIORITY WHAT: a broadcast then shows that both hosts have joined their group again.
becomes_master() {
    eventually is_master "$1"
    ip neighbour flush dev near
    pings near 192.0.2.2
    passed "$2"
}

takes_turns() {
    start_ours 5
    becomes_master 5 "OpenSM hands over to ours"
    kill -KILL "$ours"
    wait "$ours" 2>/dev/null || true
    becomes_master 1 "OpenSM takes over from a dead one of ours"
    start_ours 5
    eventually is_master 5
    kill -TERM "$opensm"
    wait "$opensm"
    start_opensm 9
    becomes_master 9 "ours hands over to OpenSM"
    kill -KILL "$opensm"
    wait "$opensm" 2>/dev/null || true
    becomes_master 5 "ours takes over from a dead OpenSM"
}

dmesg --clear
give_to_vfio "$CARD1"
give_to_vfio "$CARD2"
head -c 100K /dev/urandom >/tmp/payload
# OpenSM ignores most of the link traps that our programs cause: protocols.sh says why it must then sweep heavily.
printf '%s\n' 'sminfo_polling_timeout 1000' 'polling_retry_number 2' 'force_log_flush TRUE' 'force_heavy_sweep TRUE' \
    >/tmp/opensm.conf
load_linux
start_opensm 1
works_under OpenSM

with_host 192.0.2.2/24 takes_turns

# Linux's port starts again from nothing. Its queue pair 0 outlasts its agent at both ends of that, and a request
# in between makes it log "Unable to find port agent", so the manager is held still.
kill -STOP "$ours"
rmmod ib_ipoib mlx5_ib mlx5_core
echo 1 >"/sys/bus/pci/devices/$CARD0/reset"
load_linux
kill -CONT "$ours"
works_under "mlx sm"
kill -TERM "$ours"
wait "$ours" || fail "mlx sm: $(tail "$OUT/sm.log")"
check_log ''
