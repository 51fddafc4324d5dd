#!/bin/bash
# Linux's NVMe host against our target.
set -euo pipefail
# shellcheck source=xtask/guest/protocol-helpers.sh
. protocol-helpers.sh

NQN=nqn.2026-01.example:mlx
HOST=nqn.2026-01.example:linux
at=(--transport rdma --traddr "$OURS" --trsvcid 4420)
as_host=(--hostnqn "$HOST" --hostid 11111111-1111-4111-8111-111111111111)
as_stranger=(--hostnqn "$HOST-other" --hostid 22222222-2222-4222-8222-222222222222)
DISK=/dev/nvme0n1

is_live() { [[ $(</sys/class/nvme/nvme0/state) == live ]]; }
connections() { grep -c "$HOST has connected" /tmp/started; }

modprobe -a nvme-rdma ext4 crc32c_generic
noise /tmp/disk 24M
start_ours target /tmp/disk --nqn $NQN --allow $HOST
await_output ready
await link_is_up

listed=$(nvme discover "${at[@]}" "${as_host[@]}" --output-format json)
for line in "\"subnqn\":\"$NQN\"" "\"traddr\":\"$OURS\"" '"trsvcid":"4420"' '"trtype":"rdma"'; do
    [[ $listed == *"$line"* ]] || fail "the discovery log lacks $line: $listed"
done
listed=$(nvme discover "${at[@]}" "${as_stranger[@]}")
[[ $listed != *$NQN* ]] || fail "a stranger is told of the subsystem"
! nvme connect "${at[@]}" "${as_stranger[@]}" --nqn $NQN || fail "a stranger was admitted"
await_output "refused $HOST-other"
passed "discovery and admission"

nvme connect "${at[@]}" "${as_host[@]}" --nqn $NQN --reconnect-delay 1 --keep-alive-tmo 10
await test -b $DISK
for question in id-ctrl id-ns ns-descs list-ns smart-log error-log fw-log; do
    nvme $question $DISK >>"$OUT/nvme-$SETTING.txt" || fail "nvme $question"
done
dd if=$DISK of=/tmp/copy bs=1M count=2 iflag=direct status=none
same /tmp/disk /tmp/copy --bytes 2M
noise /tmp/file 1M
dd if=/tmp/file of=$DISK bs=256K seek=512 oflag=direct,dsync,seek_bytes status=none
same /tmp/file /tmp/disk --bytes 1M --ignore-initial 0:512
nvme flush $DISK
passed "Linux reads and writes the file's bytes"

job=(--name verify --directory /tmp/mount --size 6M --rw randwrite --bsrange 4k-64k --ioengine libaio --iodepth 32
    --direct 1 --fsync 32 --verify crc32c --verify_fatal 1 --verify_state_save 0)
mkdir -p /tmp/mount
mkfs.ext4 -q -F -E nodiscard,lazy_journal_init=1 $DISK
mount -o errors=remount-ro $DISK /tmp/mount
before=$(connections)
timeout 600 fio "${job[@]}" --output "$OUT/fio-$SETTING.txt" &
load=$!
pull_cable_under_load 2000000
wait $load || fail "fio: $(tail "$OUT/fio-$SETTING.txt")"
(($(connections) > before)) || fail "the pull did not end the connection"
is_live
umount /tmp/mount
nvme disconnect --nqn $NQN
await_output "$HOST has left"
stop

# What Linux was told is safe must be in the file itself.
fsck.ext4 -f -n /tmp/disk
modprobe loop
mount -o loop /tmp/disk /tmp/mount
fio "${job[@]}" --verify_only --output "$OUT/fio-file-$SETTING.txt" || fail "the file fails fio's verification"
umount /tmp/mount
passed "ext4 passes fio --verify and fsck across a pulled cable"

rm /tmp/{disk,copy,file}
check_log 'nvme nvme[0-9]|block nvme0n1: no usable path'
