# shellcheck shell=bash
# Stock verbs programs between two sides. The script that reads this defines a function for each side, which runs a
# command there, and fills these in: the side's RDMA device, its GID's index, and its address for both TCP and RDMA.
# shellcheck source=xtask/guest/helpers.sh
. helpers.sh

declare -A device gid address
server='' client=''
logs=$(mktemp -d)
port=18000

# The sides on the host: each process has a model, and they meet in a folder of this script's.
on_two_models() {
    trap 'rm -r "$logs"' EXIT
    ip link set lo up
    export MLX_FABRIC=$logs/fabric
    device=([first]=mlx5_0 [second]=mlx5_0) gid=([first]=0 [second]=0) address=([first]=127.0.0.2 [second]=127.0.0.3)
    server=first client=second
}
first() { LD_PRELOAD=$MLX_VERBS MLX_IP=${address[first]}/8 "$@"; }
second() { LD_PRELOAD=$MLX_VERBS MLX_IP=${address[second]}/8 "$@"; }

listens() { "$server" ss -Hltn "sport = $port" | grep -q .; }
has_said() { grep -q "$1" "$logs/server"; }

# serve COMMAND..., and then connect COMMAND...: both must succeed.
serve() { "$server" timeout 300 stdbuf -oL "$@" >"$logs/server" 2>&1 & }
await() { (eventually "$@") || fail "the server did not start: $(cat "$logs/server")"; }
connect() {
    { "$client" timeout 300 "$@" >"$logs/client" 2>&1 && wait $!; } || fail "$*: $(cat "$logs/client" "$logs/server")"
    ! grep -E 'invalid data|violation' "$logs/server" "$logs/client" || fail "$*"
}
passed() { echo "ok: $*, from $client to $server"; }

# meet GID_OPTION PROGRAM [OPTION...]: runs a program whose two sides find each other over TCP.
meet() {
    local program=("${@:2}" --port $((++port)))
    serve "${program[@]}" -d "${device[$server]}" "$1" "${gid[$server]}"
    await listens
    connect "${program[@]}" -d "${device[$client]}" "$1" "${gid[$client]}" "${address[$server]}"
}

# pingpong KIND [OPTION...]
pingpong() {
    meet -g "ibv_$1_pingpong" -n 20 "${@:2}"
    passed "ibv_$1_pingpong ${*:2}"
}

# perftest TEST [OPTION...]. An emulated processor can take longer than the usual timeout.
perftest() {
    meet -x "ib_$1" --CPU-freq --iters 50 --qp-timeout 19 "${@:2}"
    passed "ib_$*"
}

# Sends, writes and reads through the CM, and compares every byte. The server says that it listens just before it does.
# shellcheck disable=SC2120
remote_ping() {
    local program=(rping -V -C 10 -S 9000 -a "${address[$server]}" -p $((++port)) "$@")
    serve "${program[@]}" -s -d
    await has_said '^rdma_listen'
    connect "${program[@]}" -c -v
    (($(grep -c '^ping data' "$logs/client") == 10)) || fail "rping did not finish: $(tail -c 300 "$logs/client")"
    passed rping "$@"
}

# On RoCE it needs the CM. Its server runs each test in a child.
qperf_tests() {
    serve qperf --listen_port $((++port))
    await listens
    connect qperf --listen_port $port "${address[$server]}" --use_cm 1 --time 1 --timeout 120 "$@" quit
    (($(grep -cE '(latency|bw|msg_rate) += +[0-9.]*[1-9]' "$logs/client") == $#)) || fail "qperf: $(cat "$logs/client")"
    passed "qperf $*"
}

# fabric_pingpong PROVIDER ENDPOINT SIZE
fabric_pingpong() {
    local program=(fi_pingpong -p "$1" -e "$2" -S "$3" -I 20 -c)
    serve "${program[@]}" -B $((++port))
    await listens
    connect "${program[@]}" -P $port "${address[$server]}"
    passed "${program[*]}"
}

describes_device() {
    "$1" ibv_devinfo -v >"$logs/device" 2>&1 || fail "ibv_devinfo: $(cat "$logs/device")"
    { grep -q PORT_ACTIVE "$logs/device" && grep -q "GID\[  0\]:.*:${address[$1]}, RoCE v2" "$logs/device"; } ||
        fail "ibv_devinfo: $(cat "$logs/device")"
    echo "ok: ibv_devinfo"
}

every_program() {
    pingpong rc --chk --size 70000 --events
    pingpong uc --chk --size 9000
    pingpong ud --chk --size 1000 --events
    pingpong srq --chk --size 9000 --num-qp 4
    pingpong xsrq --size 9000 --events
    remote_ping
    local test
    for test in {send,write,read,atomic}_{bw,lat}; do perftest "$test"; done
    qperf_tests rc_{lat,bw} rc_rdma_{write_lat,read_bw} rc_fetch_add_mr
    fabric_pingpong verbs msg 9000
}
