#!/bin/bash
# Linux on a DPU's embedded CPU judges the model's e-switch: switchdev, representors, bridge offload and a vport's rate.
set -euo pipefail
# shellcheck source=xtask/guest/dpu-helpers.sh
. dpu-helpers.sh

load_without_probing mlx5_core bridge
dmesg --clear
start_switchdev
join far "$CARD1"
join host "$HOST0"

set_vfs "$HOST0" 1
name_representor c1pf0vf0 vf0
devlink port function set vf0 hw_addr 02:00:00:00:00:04
join tenant "$VF0_1"
[[ $(tenant ip -br link show tenant) == *02:00:00:00:00:04* ]] || fail "the VF does not have the address that it was given"

# With no rule, a function reaches its representor and nothing else.
ip address add 192.0.2.9/24 dev pf0
pings host 192.0.2.9
! host ping -c 1 -W 2 192.0.2.4 >/dev/null || fail "the host reached the VF without a bridge"
ip address flush dev pf0
echo "ok: the host reaches its representor alone"

# To offload a default VLAN, Linux needs a later card.
ip link add bridge0 up type bridge vlan_default_pvid 0
for port in uplink pf0 vf0; do ip link set "$port" master bridge0; done
talks host far
talks tenant far
talks host tenant

is_offloaded() { (($(bridge fdb show br bridge0 | grep -c offload) >= 3)); }
eventually is_offloaded
in_software() { ethtool -S pf0 | value rx_packets; }
before=$(in_software)
host ping -q -c 50 -i 0.01 -w 60 192.0.2.4 >/dev/null
host ping -q -c 50 -i 0.01 -w 60 192.0.2.2 >/dev/null
missed=$(($(in_software) - before))
((before > 0 && missed < 20)) || fail "$missed of 100 offloaded frames reached software, after $before"
echo "ok: the bridge is offloaded ($missed frames in software during 100 pings)"

# 100 KiB take 0.8 s at 1 Mbit/s.
port=$(devlink port show vf0)
devlink port function rate set "${port%%: *}" tx_max 1mbit
start=${EPOCHREALTIME/./}
talks tenant host
((${EPOCHREALTIME/./} - start > 800000)) || fail "the VF outran its limit"

ip link set vf0 down
# ethtool would ask for the reason, in a register that a VF lacks.
has_no_link() { [[ $(tenant ip link show tenant) == *NO-CARRIER* ]]; }
eventually has_no_link
unbind "$VF0_1"
set_vfs "$HOST0" 0
has_gone() { [[ ! -e /sys/class/net/vf0 ]]; }
eventually has_gone
unbind "$HOST0"
ip link delete bridge0
unbind "$CARD0"
# Linux says these of itself whenever it enters switchdev mode.
check_log 'Dropping C-tag vlan stripping|Disabling HW_VLAN CTAG FILTERING'
