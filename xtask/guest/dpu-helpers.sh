# shellcheck shell=bash
# A DPU ($CARD0, with $HOST0 and `--vfs`) cabled to a second card ($CARD1). Each function under Linux's mlx5_core gets a
# network namespace, an interface and a shell function of one name: host, tenant (the VF) or far.
# shellcheck source=xtask/guest/stations.sh
. stations.sh

host_of+=([host]=3 [tenant]=4)

host() { nsenter --net=/run/netns/host "$@"; }
tenant() { nsenter --net=/run/netns/tenant "$@"; }

# A function that its manager has not enabled would hold the module's loading up for minutes.
load_without_probing() {
    echo 0 >/sys/bus/pci/drivers_autoprobe
    modprobe -a "$@"
}

probe() { echo "$1" >/sys/bus/pci/drivers_probe; }
unbind() { echo "$1" >"/sys/bus/pci/devices/$1/driver/unbind"; }

# set_vfs FUNCTION COUNT: QEMU hides SR-IOV, so the model has a register that stands for sriov_numvfs.
set_vfs() { setpci -s "$1" "fd.b=$(printf %x "$2")"; }

# join SIDE FUNCTION
join() {
    probe "$2"
    attach "$1" "$2"
    eventually is "$1" 'Link detected' yes
}

# talks FROM TO: ping and TCP.
talks() {
    local address=192.0.2.${host_of[$2]}
    pings "$1" "$address"
    [[ -e /tmp/payload ]] || head -c 100K /dev/urandom >/tmp/payload
    "$2" timeout 120 socat -t 60 TCP-LISTEN:7,reuseaddr EXEC:cat &
    "$1" timeout 120 socat -t 60 - "TCP:$address:7,retry=200,interval=0.2" </tmp/payload >/tmp/echoed
    wait $!
    cmp /tmp/payload /tmp/echoed || fail "TCP from $1 to $2 changed the data"
    echo "ok: ping and TCP from $1 to $2"
}

# start_switchdev: Linux on the embedded CPU, with the representors named uplink and pf0. It enables the host.
start_switchdev() {
    probe "$CARD0"
    devlink dev eswitch set "pci/$CARD0" mode switchdev
    name_representor p0 uplink
    name_representor c1pf0 pf0
}

representor_of() { { grep -lx "$1" /sys/class/net/*/phys_port_name 2>/dev/null || true; } | cut -d/ -f5 | grep .; }

# name_representor PORT NAME
name_representor() {
    eventually representor_of "$1"
    ip link set "$(representor_of "$1")" name "$2"
    ip link set "$2" up
}
