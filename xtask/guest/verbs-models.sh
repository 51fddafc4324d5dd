#!/bin/bash
# Stock programs between two processes that each have a model: verbs-models.sh [short]. It runs on the host, in a
# network namespace of its own, with the library in $MLX_VERBS and this folder on the PATH.
set -euo pipefail
# shellcheck source=xtask/guest/verbs-programs.sh
. verbs-programs.sh

on_two_models
describes_device first
cc -Wall -Wextra -Werror -o "$logs/corners" "$(dirname "$0")/verbs_corners.c" -libverbs -lrdmacm -pthread
first timeout 60 "$logs/corners"
if [[ ${1-} == short ]]; then
    pingpong rc --chk --size 70000 --events
    remote_ping
    exit
fi
every_program

pingpong rc --chk --size 9000 --new_send
perftest send_bw --connection UC --size 4000
perftest send_lat --connection UD
perftest send_bw --use-srq --qp 4 --use_old_post_send
perftest atomic_bw --atomic_type CMP_AND_SWAP
remote_ping -q
fabric_pingpong 'verbs;ofi_rxm' rdm 300000
fabric_pingpong verbs dgram 1000

# cm_programs SERVER CLIENT [OPTION...]. These servers do not say when they listen, and refuse a client until then.
cm_programs() {
    serve "$1" "${@:3}"
    { (eventually second timeout 30 "${@:2}" -s "${address[first]}") && wait $!; } || fail "$*: $(cat "$logs/server")"
    passed "$*"
}
cm_programs ucmatose ucmatose -c 3 -m
cm_programs udaddy udaddy
cm_programs rdma_server rdma_client
serve mckey -m 239.0.0.1 -b "${address[first]}"
await has_said 'receiving data'
connect mckey -m 239.0.0.1 -b "${address[second]}" -s
passed mckey

MLX_DEVICE=sim:cx5@1 remote_ping
MLX_DEVICE=sim:cx4-ib pingpong rc --chk --size 9000
MLX_DEVICE=sim:cx4-ib pingpong ud --chk --size 1000

# Each side sends 20 messages of 69 packets, and their acknowledgements. What is lost must be sent again.
frames_sent() { sed -nE 's/^mlx-verbs: the model at .* sent ([0-9]+) frames.*/\1/p' "$logs/client"; }
export MLX_COUNTERS=1
MLX_CAPTURE=$logs/clean.pcap pingpong rc --chk --size 70000
clean=$(frames_sent)
((clean > 20 * 69 && $(stat -c %s "$logs/clean.pcap") > 2 * 20 * 70000)) || fail "the counters or the capture lack frames"
MLX_LOSS=1% pingpong rc --chk --size 70000
(($(frames_sent) > clean + 20)) || fail "no packet was sent again"
MLX_DELAY=5ms pingpong rc --size 64
(($(sed -nE 's/.* = ([0-9]+)\.[0-9]+ usec.iter/\1/p' "$logs/client") >= 9000)) || fail "no frame was delayed"
echo "ok: MLX_COUNTERS, MLX_CAPTURE, MLX_LOSS and MLX_DELAY"
