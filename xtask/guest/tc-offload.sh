#!/bin/bash
# Linux 6.1 judges the model's matches and actions. The filters are `skip_sw` and there is no bridge, so only the card
# can move a frame. A DPU ($CARD0) has the FDB's rules, and a second card those of a NIC.
set -euo pipefail
# shellcheck source=xtask/guest/dpu-helpers.sh
. dpu-helpers.sh

load_without_probing mlx5_core cls_flower sch_ingress act_{mirred,gact,vlan,pedit,csum,tunnel_key} vxlan 8021q
dmesg --clear
start_switchdev
join far "$CARD1"
join host "$HOST0"
set_vfs "$HOST0" 1
name_representor c1pf0vf0 vf0
join tenant "$VF0_1"
host_mac=$(host ip -j link show host | jq -r '.[0].address')
far_mac=$(far ip -j link show far | jq -r '.[0].address')
ip link add tunnel up type vxlan dstport 4789 external
for port in uplink pf0 tunnel; do tc qdisc add dev "$port" ingress; done

# rule PORT PRIORITY PROTOCOL MATCHES... action ACTION...
rule() { tc filter add dev "$1" ingress pref "$2" protocol "$3" flower skip_sw "${@:4}"; }
# tunnel_rule PRIORITY PROTOCOL VNI ...: Linux refuses `skip_sw` on a tunnel's device, so counters must show who forwarded.
tunnel_rule() {
    tc filter add dev tunnel ingress pref "$1" protocol "$2" flower \
        enc_src_ip 203.0.113.2 enc_dst_ip 203.0.113.1 enc_dst_port 4789 enc_key_id "${@:3}"
    tc filter show dev tunnel ingress pref "$1" | grep -w in_hw >/dev/null || fail "Linux did not offload: $*"
}
to() { echo action mirred egress redirect dev "$1"; }
remove() { for port in "${@:2}"; do tc filter del dev "$port" ingress pref "$1"; done; }
counted() { (($(tc -j -s filter show dev "$1" ingress pref "$2" | jq '[.. | .hw_packets? // 0] | max') >= $3)); }
is_lost() { ! "$1" ping -c 1 -W 2 "${@:2}" >/dev/null || fail "ping ${*:2} was not dropped"; }
# sees SIDE INTERFACE FILTER COMMAND...: such a frame comes in there while the command is repeated.
sees() {
    "$1" timeout 60 tcpdump -c 1 -Q in -ni "$2" "$3" >/dev/null 2>&1 &
    local listener=$!
    while [[ -e /proc/$listener ]]; do "${@:4}" >/dev/null || true; done
    wait "$listener" || fail "$2 saw no frame with: $3"
}
here() { "$@"; }

# shellcheck disable=SC2046
{
    is_lost host 192.0.2.2
    rule pf0 90 all $(to uplink)
    rule uplink 90 all dst_mac "$host_mac" $(to pf0)
    talks host far
    eventually counted pf0 90 50
    echo "ok: forward and count"

    rule pf0 1 ip ip_tos 0xb8/0xfc action drop
    rule pf0 2 ip ip_flags frag action drop
    rule pf0 3 ip ip_proto tcp dst_port 9 tcp_flags 0x2/0x12 action drop
    pings host 192.0.2.2 -Q 0xb4
    is_lost host 192.0.2.2 -Q 0xb9
    is_lost host 192.0.2.2 -s 2000
    status=0
    host timeout 2 socat - TCP:192.0.2.2:9 </dev/null || status=$?
    ((status == 124)) || fail "a SYN was answered"
    for priority in 1 2 3; do
        eventually counted pf0 "$priority" 1
        remove "$priority" pf0
    done
    pings host 192.0.2.2 -s 2000 -Q 0xb9
    echo "ok: drop, by DSCP, fragment and TCP flags"

    rule pf0 1 ip ip_proto icmp action mirred egress mirror dev vf0 $(to uplink)
    sees tenant tenant 'icmp and dst 192.0.2.2' host ping -c 1 -W 1 192.0.2.2
    pings host 192.0.2.2
    remove 1 pf0
    echo "ok: mirror"

    # Each end has a VLAN of its own, and the other is untagged.
    far ip link add link far name seven up type vlan id 7
    far ip address add 198.51.100.2/25 dev seven
    host ip address add 198.51.100.3/25 dev host
    host ip link add link host name eight up type vlan id 8
    host ip address add 198.51.100.131/25 dev eight
    far ip address add 198.51.100.130/25 dev far
    host ip neighbour add 198.51.100.2 lladdr "$far_mac" dev host
    host ip neighbour add 198.51.100.130 lladdr "$far_mac" dev eight
    far ip neighbour add 198.51.100.3 lladdr "$host_mac" dev seven
    far ip neighbour add 198.51.100.131 lladdr "$host_mac" dev far
    rule pf0 1 ip dst_ip 198.51.100.2 action vlan push id 7 priority 3 $(to uplink)
    rule uplink 1 802.1q vlan_id 7 action vlan pop $(to pf0)
    rule pf0 2 802.1q vlan_id 8 action vlan pop $(to uplink)
    rule uplink 2 ip dst_ip 198.51.100.131 action vlan push id 8 $(to pf0)
    sees far far 'vlan 7 and icmp' host ping -c 1 -W 1 198.51.100.2
    sees host host 'vlan 8 and icmp' host ping -c 1 -W 1 198.51.100.130
    pings host 198.51.100.2
    pings host 198.51.100.130
    remove 1 pf0 uplink
    remove 2 pf0 uplink
    echo "ok: push and pop VLAN, from a function and from the wire"

    # TCP passes a NAT only if every checksum is mended.
    head -c 100K /dev/urandom >/tmp/payload
    far socat -t 60 TCP6-LISTEN:77,ipv6only=0,fork EXEC:cat &
    through_nat() {
        host timeout 120 socat -t 60 - "TCP:$1:70,retry=50,interval=0.2" </tmp/payload >/tmp/echoed
        cmp /tmp/payload /tmp/echoed
    }
    for address in 192.0.2.33 2001:db8::33; do far ip neighbour add "$address" lladdr 02:00:00:00:00:33 dev far; done
    # The uplink's representor has no promiscuous mode, but Linux opens the port to the addresses that a function lists.
    for last in 33 99; do host bridge fdb add "02:00:00:00:00:$last" dev host self; done
    rule pf0 1 ip ip_proto tcp dst_port 70 action pedit ex munge eth src set 02:00:00:00:00:33 munge ip src set 192.0.2.33 \
        munge ip ttl add 0xff munge ip dsfield set 0x28 retain 0xfc munge tcp dport set 77 pipe \
        action csum ip tcp pipe $(to uplink)
    rule uplink 1 ip ip_proto tcp src_port 77 action pedit ex munge eth dst set "$host_mac" munge ip dst set 192.0.2.3 \
        munge tcp sport set 70 pipe action csum ip tcp pipe $(to pf0)
    rule pf0 2 ipv6 ip_proto tcp dst_port 70 action pedit ex munge ip6 src set 2001:db8::33 munge tcp dport set 77 pipe \
        action csum tcp pipe $(to uplink)
    rule uplink 2 ipv6 ip_proto tcp src_port 77 action pedit ex munge eth dst set "$host_mac" \
        munge ip6 dst set 2001:db8::3 munge tcp sport set 70 pipe action csum tcp pipe $(to pf0)
    sees far far 'ether src 02:00:00:00:00:33 and src 192.0.2.33 and ip[8] = 63 and ip[1] = 0x28' through_nat 192.0.2.2
    through_nat 192.0.2.2
    through_nat '[2001:db8::2]'
    remove 1 pf0 uplink
    remove 2 pf0 uplink
    echo "ok: rewrite"

    rule uplink 1 ip dst_ip 192.0.2.99 action pedit ex munge eth dst set "$far_mac" munge eth src set 02:00:00:00:00:99 pipe \
        $(to uplink)
    far ip neighbour add 192.0.2.99 lladdr 02:00:00:00:00:99 dev far
    sees far far 'dst 192.0.2.99' far ping -c 1 -W 1 192.0.2.99
    remove 1 uplink
    remove 90 pf0 uplink
    echo "ok: hairpin in the FDB"

    ip address add 203.0.113.1/24 dev uplink
    far ip address add 203.0.113.2/24 dev far
    far ip link add overlay up type vxlan id 42 dstport 4789 local 203.0.113.2 remote 203.0.113.1
    far ip address add 10.0.0.2/24 dev overlay
    host ip address add 10.0.0.3/24 dev host
    host ip link set host mtu 1400
    pings here 203.0.113.2
    into_tunnel=(action tunnel_key set id 42 src_ip 203.0.113.1 dst_ip 203.0.113.2 dst_port 4789 ttl 64 nocsum
        action mirred egress redirect dev tunnel)
    rule pf0 90 all "${into_tunnel[@]}"
    tunnel_rule 1 all 43 action tunnel_key unset $(to pf0)
    is_lost host 10.0.0.2
    tunnel_rule 90 all 42 action tunnel_key unset $(to pf0)
    pings host 10.0.0.2
    host timeout 120 socat -t 60 - TCP:10.0.0.2:77 </tmp/payload >/tmp/echoed
    cmp /tmp/payload /tmp/echoed
    tunnel_rule 2 ip 42 src_ip 10.0.0.2 ip_proto tcp src_port 77 action tunnel_key unset $(to vf0)
    sees tenant tenant 'tcp src port 77' host timeout 1 socat - TCP:10.0.0.2:77 </dev/null
    pings host 10.0.0.2
    rule pf0 1 ip ip_proto icmp action mirred egress mirror dev vf0 "${into_tunnel[@]}"
    sees tenant tenant 'icmp and dst 10.0.0.2' host ping -c 1 -W 1 10.0.0.2
    pings host 10.0.0.2
    eventually counted tunnel 90 50
    eventually counted tunnel 2 1
    tc -j -s filter show dev tunnel ingress | jq -e '[.. | .sw_packets? // 0] | max == 0' >/dev/null ||
        fail "software took frames out of the tunnel"
    echo "ok: VXLAN, by VNI and inner headers, and with a mirror"

    uplink_mac=$(ip -j link show uplink | jq -r '.[0].address')
    tool far -K hw-tc-offload on
    far tc qdisc add dev far ingress
    far tc filter add dev far ingress pref 1 protocol ip flower skip_sw dst_ip 203.0.113.9 \
        action pedit ex munge eth dst set "$uplink_mac" munge eth src set "$far_mac" pipe $(to far)
    ip neighbour add 203.0.113.9 lladdr "$far_mac" dev uplink
    sees here uplink 'dst 203.0.113.9' ping -c 1 -W 1 203.0.113.9
    far tc qdisc del dev far ingress
    echo "ok: hairpin in a NIC"
}

# 100 KiB take 0.8 s at 1 Mbit/s.
limit() { ip netns exec far sh -c "for queue in /sys/class/net/far/queues/tx-*; do echo $1 >\$queue/tx_maxrate; done"; }
limit 1
start=${EPOCHREALTIME/./}
timeout 120 socat -t 60 - TCP:203.0.113.2:77 </tmp/payload >/tmp/echoed
cmp /tmp/payload /tmp/echoed
((${EPOCHREALTIME/./} - start > 750000)) || fail "the send queue outran its limit"
limit 0
echo "ok: a send queue's rate"

for port in uplink pf0 tunnel; do tc qdisc del dev "$port" ingress; done
unbind "$VF0_1"
set_vfs "$HOST0" 0
unbind "$HOST0"
unbind "$CARD0"
# Linux says these of any card without chains of tables, and of any uplink in switchdev mode.
check_log 'post_act_init|Tc chains and priorities|C-tag vlan stripping|CTAG FILTERING'
