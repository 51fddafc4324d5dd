#!/bin/bash
# protocols.sh SETTING SCRIPT...: makes Linux on card 0 a peer for the upper protocols, and runs each script from $IN.
# The settings are roce (mlx5_ib), soft-roce and infiniband (mlx5_ib, OpenSM and IPoIB).
set -euo pipefail
export SETTING=$1 DEVICE PATH=$IN:$PATH
# shellcheck source=xtask/guest/protocol-helpers.sh
. protocol-helpers.sh

has_address() { [[ $(ibv_devinfo -v -d "$DEVICE") == *"::ffff:$THEIRS"* ]]; }

give_to_vfio "$CARD1"
case $SETTING in
roce) modprobe -a mlx5_core mlx5_ib ;;
infiniband) modprobe -a mlx5_core mlx5_ib ib_umad ib_ipoib ;;
soft-roce)
    # Without mlx5_ib the card hands RoCE packets to the network stack. mlx5_core would load it by itself.
    mkdir -p /run/modprobe.d
    echo 'install mlx5_ib /bin/false' >/run/modprobe.d/soft-roce.conf
    modprobe -a mlx5_core crc32_generic rdma_rxe
    ;;
*) fail "there is no setting '$SETTING'" ;;
esac
modprobe -a rdma_ucm configfs
mount -t configfs configfs /sys/kernel/config
eventually interface_of "$CARD0"
ip link set "$(interface_of "$CARD0")" name port
ip address add "$THEIRS/24" dev port
ip link set port up

if [[ $SETTING == soft-roce ]]; then
    DEVICE=rxe0
    rdma link add "$DEVICE" type rxe netdev port
else
    eventually ls "/sys/bus/pci/devices/$CARD0/infiniband_verbs"
    DEVICE=$(ls "/sys/bus/pci/devices/$CARD0/infiniband")
fi
if [[ $SETTING == infiniband ]]; then
    # Each program of ours takes the link down and up. After ten such traps OpenSM ignores more, and it clears a switch's
    # PortStateChange only after it has read the ports. So only a heavy sweep is sure to find the port.
    echo 'force_heavy_sweep TRUE' >/tmp/opensm.conf
    OSM_CACHE_DIR=/tmp OSM_TMP_DIR=/tmp opensm --config /tmp/opensm.conf --sweep 5 --debug 2 --log_file "$OUT/opensm.log" >/dev/null &
    eventually grep -q 1 /sys/class/net/port/carrier
else
    # The link comes up only with our driver at its other end.
    eventually has_address
fi

failed=()
for script in "${@:2}"; do
    dmesg --read-clear >>"$OUT/earlier-kernel.log"
    if ! bash "$IN/$script"; then
        failed+=("$script")
        [[ $SETTING != infiniband ]] || { date && tail -n 40 "$OUT/opensm.log"; }
    fi
    # A script that fails may leave this frozen, and the guest could then not power off.
    fsfreeze --unfreeze $FROZEN 2>/dev/null || true
    rm -f "$OUT"/card1.unplug{ged,-after}
done
((${#failed[@]} == 0)) || fail "over $SETTING: ${failed[*]}"
