#!/bin/bash
# Each way in which a host can be set up wrongly gets its own message, and the commands in that message mend it.
# It needs two cards in one slot (--one-slot), the second with an InfiniBand port.
set -euo pipefail
# shellcheck source=xtask/guest/helpers.sh
. helpers.sh

sudo() {
    "$@"
}

follow_advice() {
    eval "$(sed -n 's/^  //p' <<<"$message")" >/dev/null
}

driver_of() {
    basename "$(readlink "/sys/bus/pci/devices/$1/driver")"
}

refused 'no such PCI function.*mlx list' mlx --device 7f:1F.7 info
refused "another vendor's device.*mlx list" mlx --device 00:00.0 info
refused 'bound to no driver' mlx --device "$CARD0" info

# The override keeps mlx5_core off the second card.
echo vfio-pci >"/sys/bus/pci/devices/$CARD1/driver_override"
modprobe mlx5_core
refused "bound to mlx5_core.*$(interface_of "$CARD0") off the network" mlx --device "$CARD0" info
mlx list --json >before.json
[[ $(driver_of "$CARD0") == mlx5_core ]] || fail "the tool unbound a device"
handover=$message
refused 'bound to no driver' mlx --device "$CARD1" info
follow_advice
refused "other members.*$CARD0 \(mlx5_core\)" mlx --device "$CARD1" info
message=$handover follow_advice
mlx list --json | jq -e 'length == 2 and all(.ready)' >/dev/null || fail "the advice did not mend it"
mlx --device "$CARD0" info >/dev/null
refused 'set to InfiniBand.*ibdump' mlx --device "$CARD1" capture /tmp/frames
printf '\xd4\xc3\xb2\xa1\2\0\4\0\0\0\0\0\0\0\0\0\0\0\1\0\1\0\0\0' >/tmp/empty.pcap
refused "set to InfiniBand.*mstconfig -d $CARD1 set LINK_TYPE_P2=ETH" mlx --device "$CARD1" replay /tmp/empty.pcap --capture /tmp/frames

refused 'no permission.*chown' as_user $((128 << 20)) mlx --device "$CARD0" info
chown nobody "$(group_file_of "$CARD0")"
refused 'memlock.*8192 KiB.*prlimit' as_user $((8 << 20)) mlx --device "$CARD0" info
as_user $((128 << 20)) mlx --device "$CARD0" info >/dev/null

exec 3<>"$(group_file_of "$CARD0")"
refused 'in use.*fuser' mlx --device "$CARD0" info
exec 3>&-

eval "$(jq -r '.[0].obstacles[].undo[]' before.json)" >/dev/null
[[ $(driver_of "$CARD0") == mlx5_core ]] || fail "undoing did not give the card back to mlx5_core"
echo "ok: undoing gives the card back to mlx5_core"
