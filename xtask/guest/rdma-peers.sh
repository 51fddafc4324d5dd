#!/bin/bash
# The RDMA examples on card 1, through VFIO, against rdma-core on card 0, in both roles.
# It needs verbs_*.py in $IN. The arguments are the kernel's drivers to try: mlx5_ib, rdma_rxe or both.
set -euo pipefail
# shellcheck source=xtask/guest/stations.sh
. stations.sh
# shellcheck source=xtask/guest/remote-ping.sh
. remote-ping.sh

port=7000

# play PROGRAM ROLE SIZE [SERVICE]: ROLE is our driver's. The addresses are $ours and $theirs.
play() {
    local options=("$CARD1" "${ours[@]}" --size "$3") their_role=client status=0 answer=
    [[ $1 != pingpong ]] || options+=(--service "$4" --count 10)
    [[ $1 != verbs-tour || $device != rxe* ]] || options+=(--no-xrc)
    [[ $2 == server ]] || their_role=server
    port=$((port + 1))
    echo "$1 $their_role $port $theirs $3 ${4:+$4 10}" >&"${peer[1]}"
    if [[ $2 == server ]]; then
        timeout 180 "$1" "${options[@]}" --listen "127.0.0.1:$port" || status=$?
    else
        read -r -t 180 answer <&"${peer[0]}" || fail "the peer does not listen"
        timeout 180 "$1" "${options[@]}" --connect "127.0.0.1:$port" || status=$?
    fi
    # If the peer has failed, this lets it say why.
    read -r -t 180 answer <&"${peer[0]}" || true
    [[ $status == 0 && $answer == "verified $port" ]] || fail "a side did not verify: $*"
    echo "ok: $* against $device"
}

# with_peer INTERFACE COMMAND: runs the command while the peer waits for jobs on $device.
with_peer() {
    coproc peer { python3 "$IN/verbs_peer.py" "$device" "$1"; }
    local process=$! jobs=${peer[1]}
    "$2"
    exec {jobs}>&-
    wait "$process"
}

over_ipv4() {
    ours=(--ip 192.0.2.2) theirs=192.0.2.1
    for role in client server; do
        play remote-memory "$role" 100001
        play pingpong "$role" 10001 reliable
        play pingpong "$role" 3001 unreliable
        play pingpong "$role" 1024 datagram
    done
    play pingpong client 0 reliable
    # Each side plays both roles in it.
    play verbs-tour client 10001
}

over_tagged_ipv6() {
    ours=(--ip 2001:db8::2 --vlan 7) theirs=2001:db8::1
    play remote-memory client 100001
    play remote-memory server 100001
    play pingpong client 1000 datagram
}

dmesg --clear
give_to_vfio "$CARD1"
# Keep mlx5_core from loading mlx5_ib by itself.
echo /bin/false >/proc/sys/kernel/modprobe
modprobe -a mlx5_core 8021q ib_uverbs rdma_ucm
eventually interface_of "$CARD0"
ip link set "$(interface_of "$CARD0")" name port
ip -batch - <<END
link set lo up
address add 192.0.2.1/24 dev port
link set port up
link add link port name tagged up type vlan id 7
address add 2001:db8::1/64 dev tagged nodad
END

for driver in "$@"; do
    if [[ $driver == rdma_rxe ]]; then
        # Without mlx5_ib the card hands RoCE packets to the network stack, and so to Soft-RoCE.
        modprobe -a crc32_generic rdma_rxe
        device=rxe0
        rdma link add "$device" type rxe netdev port
    else
        modprobe "$driver"
        eventually ls "/sys/bus/pci/devices/$CARD0/infiniband_verbs"
        device=$(ls "/sys/bus/pci/devices/$CARD0/infiniband")
    fi
    with_peer port over_ipv4
    with_peer tagged over_tagged_ipv6
    remote_pings 192.0.2.2 192.0.2.1
    [[ $driver != rdma_rxe ]] || rdma link delete "$device"
    rmmod "$driver"
done
check_log ''
