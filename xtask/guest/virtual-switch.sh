#!/bin/bash
# The virtual-switch example on a DPU's embedded CPU. Linux runs the host, and its VXLAN device is the tunnel's far end.
set -euo pipefail
# shellcheck source=xtask/guest/dpu-helpers.sh
. dpu-helpers.sh

load_without_probing mlx5_core vxlan
dmesg --clear
give_to_vfio "$CARD0"
virtual-switch "$CARD0" --timeout 8 >/tmp/switch &
switch=$!
eventually grep -qx ready /tmp/switch
join far "$CARD1"
far ip -batch - <<END
link set far mtu 1550
address add 203.0.113.2/24 dev far
link add overlay up type vxlan id 42 dstport 4789 local 203.0.113.2 remote 203.0.113.1 dev far
address add 10.0.0.2/24 dev overlay
END

join host "$HOST0"
host ip address add 10.0.0.3/24 dev host

# Packets that set out before the rule is in force reach software too, so the first goes alone.
host ping -q -c 1 -W 60 10.0.0.2 >/dev/null || fail "the first ping was lost"
host ping -q -c 30 -i 0.05 -s 1472 -M "do" -w 60 10.0.0.2 >/dev/null || fail "pings were lost"
head -c 300K /dev/urandom >/tmp/payload
far socat -t 60 TCP-LISTEN:7 EXEC:cat &
eventually far grep -q ':0007 ' /proc/net/tcp
host timeout 120 socat -t 60 - TCP:10.0.0.2:7 </tmp/payload >/tmp/echoed
cmp /tmp/payload /tmp/echoed
echo "ok: ping and TCP pass through the tunnel"

# ended COUNT: whether so many flows have aged out.
ended() { (($(grep -c 'in software' /tmp/switch) >= $1)); }
eventually ended 4
grep 'in software' /tmp/switch
awk '/in software/ { if ($(NF - 6) != 1 || $(NF - 3) < 28) bad = 1 } END { exit bad }' /tmp/switch ||
    fail "more than first packets reached software"
echo "ok: only each flow's first packet reached software"

pings host 10.0.0.2
eventually ended 6
echo "ok: a flow that has aged out starts afresh"

unbind "$HOST0"
kill -INT "$switch"
wait "$switch"
check_log ''
