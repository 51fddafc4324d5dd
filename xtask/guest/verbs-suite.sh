#!/bin/bash
# rdma-core's own tests, on a process's model: verbs-suite.sh TREE [ARGUMENT...]. It runs on the host, in network and
# mount namespaces of its own, with the library in $MLX_VERBS. The tests and their Python are the guest's, from TREE.
set -euo pipefail
# shellcheck source=xtask/guest/helpers.sh
. helpers.sh

tree=$1 libraries=$1/usr/lib/x86_64-linux-gnu
shift
# The suite skips what a device does not offer, so a verb that was lost would otherwise go unnoticed.
least_passed=$(($# ? 1 : 88))

work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
cd "$work"
cp -r "$tree/usr/share/doc/rdma-core/tests" .
gunzip tests/*.gz

# Beside the verbs, the suite asks the kernel for the first P_Key and for its RDMA links.
mount -t tmpfs tmpfs /sys/class
mkdir -p /sys/class/infiniband/mlx5_0/ports/1/pkeys bin
echo 0xffff >/sys/class/infiniband/mlx5_0/ports/1/pkeys/0
printf '#!/bin/sh\necho []\n' >bin/rdma
chmod +x bin/rdma
# Where the host has huge pages, a test insists on queues in them, which the library refuses.
mount -t tmpfs tmpfs /sys/kernel/mm

PATH=$work/bin:$PATH PYTHONHOME=$tree/usr MLX_FABRIC=$work/fabric "$libraries/ld-linux-x86-64.so.2" \
    --library-path "$libraries" --preload "$MLX_VERBS" "$tree/usr/bin/python3" \
    tests/run_tests.py --verbose --dev mlx5_0 --gid 0 "$@" >log 2>&1 ||
    fail "rdma-core's tests: $(sed -n '/^=====/,$p' log | grep . || tail log)"
ran=$(sed -nE 's/^Ran ([0-9]+) tests? in .*/\1/p' log)
skipped=$(sed -nE 's/^OK \(skipped=([0-9]+)\)$/\1/p' log)
((ran - skipped >= least_passed)) || fail "only $((ran - skipped)) of rdma-core's tests passed"
echo "ok: rdma-core's tests: $((ran - skipped)) passed, 0 failed, ${skipped:-0} skipped"
