#!/bin/bash
# Our NVMe initiator against Linux's nvmet-rdma.
set -euo pipefail
# shellcheck source=xtask/guest/protocol-helpers.sh
. protocol-helpers.sh

NQN=nqn.2026-01.example:linux
HOST=nqn.2026-01.example:mlx
URL=nvme://$THEIRS/$NQN
subsystem=/sys/kernel/config/nvmet/subsystems/$NQN
port=/sys/kernel/config/nvmet/ports/1

# namespace NUMBER BLOCK_SIZE: serves /tmp/disk$NUMBER.
namespace() {
    noise "/tmp/disk$1" 8M
    mkdir "$subsystem/namespaces/$1"
    losetup --find --show --sector-size "$2" "/tmp/disk$1" | tr -d '\n' >"$subsystem/namespaces/$1/device_path"
    echo 1 >"$subsystem/namespaces/$1/enable"
}

modprobe -a loop nvmet-rdma
mkdir "$subsystem" "$port" "/sys/kernel/config/nvmet/hosts/$HOST"
ln -s "/sys/kernel/config/nvmet/hosts/$HOST" "$subsystem/allowed_hosts"
namespace 1 512
namespace 2 4096
echo rdma >"$port/addr_trtype"
echo ipv4 >"$port/addr_adrfam"
echo "$THEIRS" >"$port/addr_traddr"
echo 4420 >"$port/addr_trsvcid"
ln -s "$subsystem" "$port/subsystems"

cp /tmp/disk2 /tmp/before
noise /tmp/file 300001
ours copy /tmp/file "$URL/2" --initiator $HOST
same /tmp/file /tmp/disk2 --bytes 300001
same /tmp/before /tmp/disk2 --ignore-initial 300001
passed "a file that ends within a block is written, and the rest of the disk stays"

refused 'does not admit this host' ours copy "$URL/1" /tmp/copy
refused 'no subsystem of that NQN' ours copy "$URL-other/1" /tmp/copy --initiator $HOST
refused 'no such namespace' ours copy "$URL/3" /tmp/copy --initiator $HOST
[[ ! -e /tmp/copy ]] || fail "a copy that failed has left a file"

noise /tmp/file 8M
start_ours copy /tmp/file "$URL/1" --initiator $HOST
pull_cable_under_load
finish
grep 'connecting again' /tmp/started || fail "the pull did not end the connection"
same /tmp/file /tmp/disk1
passed "writing crosses a pulled cable"

start_ours copy "$URL/1" /tmp/copy --initiator $HOST
pull_cable_under_load
finish
grep 'connecting again' /tmp/started || fail "the pull did not end the connection"
same /tmp/file /tmp/copy
passed "reading crosses a pulled cable"

# The write hangs for longer than the initiator waits. The fabric makes no difference to that.
if [[ $SETTING == roce ]]; then
    make_slow_disk
    mkdir "$subsystem/namespaces/3"
    echo -n "$slow" >"$subsystem/namespaces/3/device_path"
    echo 1 >"$subsystem/namespaces/3/enable"
    noise /tmp/file 4K
    fsfreeze --freeze $FROZEN
    start_ours copy /tmp/file "$URL/3" --initiator $HOST
    await is_hanging
    await_output 'connecting again'
    sleep 8
    writes=$(hanging_writes)
    fsfreeze --unfreeze $FROZEN
    finish
    ((writes == 1)) || fail "$writes writes were in the store at once"
    same /tmp/file $FROZEN/disk --bytes 4096
    rmdir "$subsystem/namespaces/3"
    passed "a write is sent again only after the lost controller's has ended"
fi

rm "$port/subsystems/$NQN"
rmdir "$port"
for number in 1 2; do
    device=$(<"$subsystem/namespaces/$number/device_path")
    rmdir "$subsystem/namespaces/$number"
    losetup --detach "$device"
done
rm /tmp/{disk1,disk2,before,file,copy}
check_log 'nvmet.*(not allowed|invalid subsystem|keep-alive timer|fatal error|failed with status|with status)'
