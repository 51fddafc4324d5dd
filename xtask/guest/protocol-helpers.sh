# shellcheck shell=bash
# For the scripts that protocols.sh runs. Linux has card 0, as the interface "port", and card 1 is free for VFIO.
# $SETTING is roce, soft-roce or infiniband, and $DEVICE is Linux's RDMA device.
# shellcheck disable=SC2034
# shellcheck source=xtask/guest/stations.sh
. stations.sh

THEIRS=192.0.2.1
OURS=192.0.2.2
OUR_CIDR=$OURS/24

passed() { echo "ok: $*, over $SETTING ($SECONDS s)"; }

# forget: our queue pair for IPoIB may have another number than in the last program.
forget() { ip neighbour flush dev port; }

# ours COMMAND ARGUMENT...: runs `mlx COMMAND` on card 1, with our address.
ours() {
    forget
    timeout 600 mlx --device "$CARD1" "$@" --ip "$OUR_CIDR"
}

# start COMMAND...: runs it in the background, as $started, with its output in /tmp/started. It gets SIGTERM if the
# script ends first.
start() {
    forget
    : >/tmp/started
    timeout 900 "$@" >/tmp/started 2>&1 &
    started=$!
    started_words=$*
}
start_ours() { start mlx --device "$CARD1" "$@" --ip "$OUR_CIDR"; }

# await COMMAND...: waits up to five minutes for it to succeed, while the started program must go on running.
await() {
    local deadline=$((SECONDS + 300))
    until "$@" >/dev/null 2>&1; do
        kill -0 "$started" 2>/dev/null || "$@" >/dev/null 2>&1 || fail "$started_words ended before $*: $(tail /tmp/started)"
        ((SECONDS < deadline)) || fail "still not so after five minutes: $*: $(tail /tmp/started)"
        sleep 0.2
    done
}

# await_output PATTERN
await_output() { await grep -q "$1" /tmp/started; }

# finish: the started program must end with status 0. stop asks it to.
finish() { wait "$started" || fail "$started_words ended with status $?: $(tail /tmp/started)"; }
stop() {
    kill -TERM "$started"
    finish
}

# noise FILE SIZE. It is printable, since tshark takes some random bytes for a protocol's header.
noise() { head -c "$2" <(base64 -w 0 /dev/urandom) >"$1"; }

# same FILE FILE [OPTION...]
same() { cmp "$@" || fail "$1 and $2 differ"; }

# make_slow_disk: makes $slow a block device whose writes hang while the file system at $FROZEN is frozen.
FROZEN=/tmp/frozen
make_slow_disk() {
    modprobe -a loop ext4
    if mkdir $FROZEN 2>/dev/null; then
        mkfs.ext4 -q /tmp/file-system 4M
        mount -o loop /tmp/file-system $FROZEN
        truncate -s 1M $FROZEN/disk
    fi
    slow=$(losetup --find --show --nooverlap $FROZEN/disk)
}

# has_logged COUNT PATTERN
has_logged() { (($(dmesg | grep -c "$2") >= $1)); }

hanging_writes() { awk '{ print $2 }' "/sys/block/${slow#/dev/}/inflight"; }
is_hanging() { (($(hanging_writes) > 0)); }

# Our card is on the switch's second port.
link_is_up() {
    if [[ $SETTING == infiniband ]]; then
        [[ $(smpquery -D portinfo 0,1 2) =~ LinkState:\.*Active ]]
    else
        [[ $(</sys/class/net/port/carrier) == 1 ]]
    fi
}
link_is_down() { ! link_is_up; }

# The model watches for this file.
pull_cable() {
    touch "$OUT/card1.unplugged"
    eventually link_is_down
}
restore_cable() {
    rm "$OUT/card1.unplugged"
    eventually link_is_up
}

# pull_cable_when SECONDS COMMAND...: once the command succeeds, which shows that the started program is at work, pulls
# the cable for that long. The program must outlast that, or the pull would have shown nothing.
pull_cable_when() {
    await "${@:2}"
    pull_cable
    sleep "$1"
    kill -0 "$started" 2>/dev/null || fail "$started_words ended before the cable was back: $(tail /tmp/started)"
    restore_cable
}

# How long a cable stays out so that a connection fails: on RoCE a QP tries 8 times, for 1.1 s each. Soft-RoCE is slower.
OUTAGE=20

# pull_cable_under_load [BYTES]: an outage, once that much more has passed. The model counts, since a shell is too slow.
# shellcheck disable=SC2120
pull_cable_under_load() {
    echo "${1:-1000000}" >"$OUT/card1.unplug-after"
    pull_cable_when "$OUTAGE" test -e "$OUT/card1.unplugged"
}

trap '[[ -z ${started:-} ]] || kill -TERM "$started" 2>/dev/null || true' EXIT
