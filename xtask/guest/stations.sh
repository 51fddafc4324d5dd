# shellcheck shell=bash
# Two cabled cards under Linux's mlx5_core, each in a network namespace of its own so that traffic must use the
# cable. "near" and "far" name the namespaces, their interfaces, and the functions that run a command there.
# shellcheck source=xtask/guest/helpers.sh
. helpers.sh

declare -A host_of=([near]=1 [far]=2)

near() { nsenter --net=/run/netns/near "$@"; }
far() { nsenter --net=/run/netns/far "$@"; }

# tool SIDE OPTION [ARGUMENT...]: ethtool on that side's interface.
tool() { "$1" ethtool "$2" "$1" "${@:3}"; }

# value NAME: what follows "NAME:" on the first such line of the input.
value() { sed -nE "s/^\s*$1\s*:\s*(.*\S)\s*$/\1/p" | sed -n 1p; }

# is SIDE NAME VALUE [OPTION]: whether ethtool shows that.
is() { [[ $("$1" ethtool "${@:4}" "$1" | value "$2") == "$3" ]]; }

# attach SIDE CARD
attach() {
    [[ -e /run/netns/$1 ]] || ip netns add "$1"
    eventually interface_of "$2"
    ip link set "$(interface_of "$2")" netns "$1" name "$1"
    "$1" ip -batch - <<END
address add 192.0.2.${host_of[$1]}/24 dev $1
address add 2001:db8::${host_of[$1]}/64 dev $1 nodad
link set $1 up
END
}

load() {
    modprobe mlx5_core
    attach near "$CARD0"
    attach far "$CARD1"
    eventually is near 'Link detected' yes
    eventually is far 'Link detected' yes
}

# pings SIDE ADDRESS [OPTION...]: once the way is open, one must be answered. Its report is left in $pinged.
# shellcheck disable=SC2034
pings() {
    eventually "$1" ping -c 1 -W 1 "${@:2}"
    pinged=$("$1" ping -q -c 1 -W 20 "${@:2}") || fail "ping ${*:2} was lost"
}

serve_echo() {
    head -c 100K /dev/urandom >/tmp/payload
    far socat -t 60 TCP6-LISTEN:7,ipv6only=0,fork EXEC:cat &
}

# echoes ADDRESS: TCP each way between near and that address of far.
echoes() {
    near timeout 120 socat -t 60 - "TCP:$1:7,retry=50,interval=0.2" </tmp/payload >/tmp/echoed
    cmp /tmp/payload /tmp/echoed || fail "TCP to $1 changed the data"
}

# look: finds how far each of the two drivers' statistics has grown since the last look.
declare -A grown
look() {
    local name growth
    : >>/tmp/seen
    tool near -S >/tmp/near &
    tool far -S >/tmp/far
    wait $!
    awk 'FILENAME == "/tmp/seen" { seen[$1] = $2; next }
        $2 + 0 > 0 {
            name = substr(FILENAME, 6) "." substr($1, 1, length($1) - 1)
            print name, $2 >"/tmp/seen"
            if ($2 != seen[name]) print name, $2 - seen[name]
        }' /tmp/seen /tmp/near /tmp/far >/tmp/grown
    grown=()
    while read -r name growth; do grown[$name]=$growth; done </tmp/grown
}

# expect SIDE NAME CONDITION: about that statistic's growth at the last look, such as '>= 3'.
expect() {
    local growth=${grown[$1.$2]:-0}
    local condition="$growth $3"
    ((condition)) || fail "$2 of the $1 card grew by $growth, which is not $3"
}

# expect_both NAME CONDITION
expect_both() {
    expect near "$@"
    expect far "$@"
}

# check_log PATTERN: the kernel has not warned since `dmesg --clear`, but for lines that match.
check_log() {
    local busy_host='sched: DL replenish|hrtimer: interrupt took'
    # The messages that it counts are judged by their first ones.
    local rate_limit='callbacks suppressed'
    {
        dmesg --level=emerg,alert,crit,err,warn
        dmesg --level=notice,info | grep -iE 'mlx5.*(fail|error|syndrome)' || true
    } | grep -vE "$busy_host|$rate_limit${1:+|$1}" >/tmp/warnings || true
    [[ ! -s /tmp/warnings ]] || fail "the kernel warned: $(cat /tmp/warnings)"
    echo "ok: the kernel's log is clean"
}
