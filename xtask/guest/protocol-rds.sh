#!/bin/bash
# The datagrams example against Linux's AF_RDS sockets. Each side pings the other and has it echo messages of up to 1 MiB,
# whose bytes and order it checks. It needs rds_peer.py in $IN.
set -euo pipefail
# shellcheck source=xtask/guest/protocol-helpers.sh
. protocol-helpers.sh

modprobe -a rds rds_rdma

# linux_asks COUNT [COMMAND...]: the command runs meanwhile.
linux_asks() {
    start datagrams "$CARD1" --ip "$OURS"
    await_output listening
    await link_is_up
    timeout 600 python3 "$IN/rds_peer.py" ask "$THEIRS" "$OURS" "$1" &
    local asker=$!
    "${@:2}"
    wait "$asker" || fail "Linux's client failed: $(cat /tmp/started)"
    stop
}

# we_ask COUNT [COMMAND...]
we_ask() {
    timeout 600 python3 "$IN/rds_peer.py" echo "$THEIRS" >/tmp/rds-echo &
    local echoer=$!
    eventually grep -q listening /tmp/rds-echo
    start datagrams "$CARD1" --ip "$OURS" --connect "$THEIRS" --count "$1"
    "${@:2}"
    finish
    kill "$echoer"
    wait "$echoer" || true
}

# Each program is a restart of our side, while Linux keeps its connection's sequence numbers.
we_ask 16
grep -q congested /tmp/started || fail "Linux's congestion map held nothing back: $(cat /tmp/started)"
passed "Linux answers our ping, and echoes 16 messages through a congested port"
linux_asks 16
passed "we answer Linux's ping, and echo 16 messages"
we_ask 48 pull_cable_under_load 2000000
passed "our messages and Linux's echoes cross a pulled cable once and in order"
linux_asks 48 pull_cable_under_load 2000000
passed "Linux's messages and our echoes cross a pulled cable once and in order"

# Python's AF_RDS has no IPv6, but the kernel answers pings by itself.
ip address add 2001:db8::1/64 dev port nodad
start datagrams "$CARD1" --ip 2001:db8::2 --connect 2001:db8::1 --count 0
finish
passed "Linux answers our ping by IPv6"

# Otherwise Linux goes on calling our address.
rmmod rds_rdma
ip address delete 2001:db8::1/64 dev port
check_log 'RDS/(IB|RDMA): .*(disconnecting and reconnecting|rejected, dropping connection)|non-flush error status = 12'
