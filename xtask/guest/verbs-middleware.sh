#!/bin/bash
# Open MPI and uDAPL among processes that each have a model. It runs like verbs-models.sh.
set -euo pipefail
# shellcheck source=xtask/guest/verbs-programs.sh
. verbs-programs.sh

on_two_models

# four_ranks OPTION...: the options leave out shared memory and TCP. Each rank gets 9 of the longest messages or more.
four_ranks() {
    timeout 300 mpirun --allow-run-as-root --oversubscribe -n 4 -x LD_PRELOAD="$MLX_VERBS" -x MLX_COUNTERS=1 "$@" \
        "$logs/mpi" >"$logs/ranks" 2>&1 || fail "mpirun $*: $(cat "$logs/ranks")"
    (($(grep -c '^rank . verified' "$logs/ranks") == 4)) || fail "not all ranks verified: $(cat "$logs/ranks")"
    (($(awk '/^mlx-verbs: the model/ && $(NF - 1) > 9 * 800000' "$logs/ranks" | wc -l) == 4)) ||
        fail "the data did not go through the models: $(cat "$logs/ranks")"
    echo "ok: mpirun $*"
}

mpicc -O1 -Wall -Wextra -Werror -o "$logs/mpi" "$(dirname "$0")/verbs_mpi.c"
four_ranks --mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include 'verbs;ofi_rxm' --mca btl self --mca osc pt2pt
# openib looks for devices only where this folder exists.
mkdir -p "$logs/class/infiniband"
four_ranks -x MLX_DEVICE=sim:cx4-ib -x SYSFS_PATH="$logs" --mca pml ob1 --mca btl self,openib \
    --mca btl_openib_allow_ib 1 --mca osc rdma

# dapl_test PROVIDER [OPTION...]. The client uses the name of the server's provider, so each has a registry of its own.
dapl_test() {
    local side place
    for side in first second; do
        [[ $1 == ofa ]] && place="${address[$side]} 0" || place='mlx5_0 1'
        echo "mlx u2.0 nonthreadsafe default libdapl$1.so.2 dapl.2.0 \"$place\" \"\"" >"$logs/$side.conf"
    done
    DAT_OVERRIDE=$logs/first.conf serve dtest -P mlx -b 100000 "${@:2}" -s
    port=15828 await listens
    DAT_OVERRIDE=$logs/second.conf connect dtest -P mlx -b 100000 "${@:2}" -h "${address[first]}"
    (($(cat "$logs/server" "$logs/client" | grep -c 'Test Complete. PASSED') == 2)) || fail "dtest: $(cat "$logs/client")"
    passed "dtest over libdapl$*"
}

for provider in ofa oscm; do
    dapl_test $provider -B 20
    dapl_test $provider -D -B 20
done
