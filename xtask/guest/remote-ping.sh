# shellcheck shell=bash
# The remote-ping example on card 1, through VFIO, against rdma-core's rping.
# shellcheck source=xtask/guest/helpers.sh
. helpers.sh

# remote_pings OURS THEIRS [OPTION...]: each side is the server once, and each client checks every byte.
remote_pings() {
    local our_ping=(timeout 180 remote-ping "$CARD1" --ip "$1" "${@:3}") their_ping=(timeout 180 rping -V -C 10 -S 9000)
    ip neighbour flush to "$1"
    "${our_ping[@]}" >/tmp/server 2>&1 &
    (eventually grep -q listening /tmp/server) || fail "remote-ping: $(cat /tmp/server)"
    { "${their_ping[@]}" -c -v -a "$1" >/tmp/client 2>&1 && wait $!; } ||
        fail "rping to $1: $(tail -c 500 /tmp/client /tmp/server)"
    (($(grep -c '^ping data' /tmp/client) == 10)) || fail "rping did not finish: $(tail -c 300 /tmp/client)"
    echo "ok: rping connects to $1"

    ip neighbour flush to "$1"
    "${their_ping[@]}" -s -a "$2" >/tmp/server 2>&1 &
    eventually listens_for_rdma env
    { "${our_ping[@]}" --connect "$2" --size 9000 && wait $!; } || fail "remote-ping to $2: $(tail -c 500 /tmp/server)"
    echo "ok: remote-ping connects to $2"
}
