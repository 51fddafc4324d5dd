#!/bin/bash
# `mlx switch` on a DPU's embedded CPU through VFIO, with Linux on the host's function, on a VF and on a second card.
set -euo pipefail
# shellcheck source=xtask/guest/roce-helpers.sh
. roce-helpers.sh
# shellcheck source=xtask/guest/dpu-helpers.sh
. dpu-helpers.sh

give_to_vfio "$CARD0"
load_without_probing mlx5_core mlx5_ib rdma_ucm
dmesg --clear
mlx --device "$CARD0" switch >/tmp/switch 2>/tmp/notes &
manager=$!
trap 'cat /tmp/notes /tmp/switch' EXIT
eventually grep -qx ready /tmp/switch
join far "$CARD1"
join host "$HOST0"
set_vfs "$HOST0" 1
eventually grep 'VF 1 has the address' /tmp/notes
join tenant "$VF0_1"

talks host far
talks far tenant
talks tenant host

device=([far]=$(device_of "$CARD1") [host]=$(device_of "$HOST0") [tenant]=$(device_of "$VF0_1"))
for side in far host tenant; do
    address[$side]=192.0.2.${host_of[$side]}
    eventually is_active "$side"
    eventually find_gid "$side" v2
done
for pair in 'host far' 'far tenant' 'tenant host'; do
    read -r client server <<<"$pair"
    pingpong rc
done

# The VF takes the address of the host, and then one that nobody has. Neither neighbour may see its pings.
echoes_seen() { "$1" grep '^Icmp: [0-9]' /proc/net/snmp | cut -d' ' -f2; }
address_of() { "$1" ip -br link show "$1" | awk '{ print $3 }'; }
own=$(address_of tenant)
seen="$(echoes_seen far) $(echoes_seen host)"
for spoofed in "$(address_of host)" 02:00:00:00:00:99; do
    tenant ip link set tenant address "$spoofed"
    for side in far host; do
        tenant ip neighbour replace "${address[$side]}" lladdr "$(address_of "$side")" dev tenant
        ! tenant ping -c 2 -i 0.2 -W 1 "${address[$side]}" >/dev/null || fail "a ping from $spoofed was answered"
    done
done
[[ "$(echoes_seen far) $(echoes_seen host)" == "$seen" ]] || fail "a ping with a spoofed source arrived"
tenant ip link set tenant address "$own"
pings tenant 192.0.2.2
[[ "$(echoes_seen far) $(echoes_seen host)" != "$seen" ]] || fail "the count of pings does not move"
echo "ok: a spoofed source reaches nobody"

# Not through its function, whose subshell would get the signal instead.
nsenter --net=/run/netns/tenant ping -q -i 0.1 -w 600 192.0.2.2 >/tmp/pings &
pinger=$!
unbind "$HOST0"
join host "$HOST0"
kill -INT $pinger
wait $pinger
read -r sent answered < <(awk '/transmitted/ { print $1, $4 }' /tmp/pings)
# The last may still be on its way.
((sent > 5 && answered >= sent - 1)) || fail "the VF lost pings while the host reloaded: $(cat /tmp/pings)"
talks host tenant
echo "ok: the host's driver reloaded under the VF's traffic ($answered of $sent pings answered)"

unbind "$VF0_1"
unbind "$HOST0"
kill -TERM $manager
wait $manager || fail "mlx switch failed"
grep -Eq '^VF 1, .*\(([89]|[0-9]{2,}) blocked\)' /tmp/switch || fail "the spoofed frames were not counted"
! grep error /tmp/notes || fail "mlx switch reported an error"
check_log ''
