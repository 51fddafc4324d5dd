#!/bin/bash
# Stock programs on this driver through VFIO, on card 1, against the same on mlx5_ib, on card 0, in both roles.
# cargo xtask guest --sim=--roce --sim=--switched --card PROFILE --card PROFILE xtask/guest/verbs.sh
set -euo pipefail
# shellcheck source=xtask/guest/stations.sh
. stations.sh
# shellcheck source=xtask/guest/verbs-programs.sh
. verbs-programs.sh

address=([linux]=192.0.2.1 [ours]=192.0.2.2)
linux() { "$@"; }
ours() { LD_PRELOAD=$MLX_VERBS MLX_DEVICE=$CARD1 MLX_IP=${address[ours]}/24 nsenter --net=/run/netns/ours "$@"; }

dmesg --clear
give_to_vfio "$CARD1"
modprobe -a mlx5_ib rdma_ucm veth
eventually interface_of "$CARD0"
ip link set "$(interface_of "$CARD0")" name port
# The programs use one address for both TCP and RDMA. This driver's card has no TCP, so that takes another way.
ip -batch - <<END
address add ${address[linux]}/24 dev port
link set port up
netns add ours
link add bypass type veth peer name bypass netns ours
link set bypass up
route add ${address[ours]} dev bypass src ${address[linux]} table 7
rule add ipproto tcp table 7
END
ip -netns ours -batch - <<END
address add ${address[ours]}/24 dev bypass
link set bypass up
link set lo up
END

eventually ls "/sys/bus/pci/devices/$CARD0/infiniband_verbs"
device=([linux]=$(ls "/sys/bus/pci/devices/$CARD0/infiniband") [ours]=mlx5_0)
find_gid() {
    [[ $(ibv_devinfo -v) =~ PORT_ACTIVE.*GID\[\ *([0-9]+)\]:[[:space:]]*"::ffff:${address[linux]}, RoCE v2" ]] &&
        gid=([linux]=${BASH_REMATCH[1]} [ours]=0)
}
eventually find_gid

describes_device ours
server=ours client=linux
every_program
server=linux client=ours
every_program
check_log ''
