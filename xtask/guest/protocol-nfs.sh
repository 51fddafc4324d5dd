#!/bin/bash
# `mlx copy` and the nfs-list example against Linux's nfsd.
set -euo pipefail
# shellcheck source=xtask/guest/protocol-helpers.sh
. protocol-helpers.sh

# /srv is the server's root, and the path crosses into another export.
share=/srv/share
url=nfs://$THEIRS/share

start_server() {
    echo '-3 +4' >/proc/fs/nfsd/versions
    echo 'rdma 20049' >/proc/fs/nfsd/portlist
    exportfs -o rw,sync,fsid=1,no_subtree_check "$OURS:$share"
    exportfs -o ro,fsid=2,no_subtree_check "$OURS:/srv/fixed"
    echo 4 >/proc/fs/nfsd/threads
}
stop_server() { echo 0 >/proc/fs/nfsd/threads; }

modprobe -a nfsd rpcrdma
mount -t nfsd nfsd /proc/fs/nfsd
# The overlay that is the guest's root cannot be exported.
mount -t tmpfs srv /srv
mkdir "$share" /srv/fixed
mount -t tmpfs -o size=40M share "$share"
mount -t tmpfs fixed /srv/fixed
exportfs -o ro,fsid=0,crossmnt,no_subtree_check "$OURS:/srv"
echo 10 >/proc/fs/nfsd/nfsv4gracetime
rpc.mountd --foreground --no-udp --no-tcp -N 3 >/tmp/mountd 2>&1 &
daemons=("$!")
mkdir -p /run/rpc_pipefs
mount -t rpc_pipefs rpc_pipefs /run/rpc_pipefs
nfsdcld --foreground --storagedir /tmp/nfs-clients >/tmp/nfsdcld 2>&1 &
daemons+=("$!")
eventually ls /tmp/nfs-clients/main.sqlite
start_server

mkdir -m 777 "$share/deep"
noise /tmp/nfs-source 3000001
noise "$share/deep/a b" 4000000
chmod 666 "$share/deep/a b"
ours copy /tmp/nfs-source "$url/deep/a%20b"
same /tmp/nfs-source "$share/deep/a b"
ours copy "$url/deep/a%20b" /tmp/nfs-back
same /tmp/nfs-source /tmp/nfs-back
passed "a file of an odd length replaces a longer one, and comes back"

: >/tmp/nfs-empty
chmod 640 /tmp/nfs-empty
ours copy /tmp/nfs-empty "$url/new" --user 1234:567
[[ $(stat -c '%s %u %a' "$share/new") == '0 1234 640' ]] || fail "the new file is $(stat "$share/new")"
refused 'no such file' ours copy "$url/missing" /tmp/nfs-back
refused 'permission denied' ours copy /tmp/nfs-source "$url/new"
refused 'read-only' ours copy /tmp/nfs-source "nfs://$THEIRS/fixed/new"
same /tmp/nfs-source /tmp/nfs-back
[[ -z $(ls /proc/fs/nfsd/clients) ]] || fail "nfsd still knows a client"
passed "a new file has its owner and mode, refusals say why, and nfsd keeps no state"

# These take several READDIRs.
touch "$share/deep/"{1..200} "$share/deep/$(printf 'n%.0s' {1..255})"
mkdir "$share/deep/folder"
ln -s 1 "$share/deep/link"
forget
timeout 300 nfs-list "$CARD1" --ip "$OURS" "$THEIRS" share/deep | sort >/tmp/nfs-listed
find "$share/deep" -mindepth 1 -printf '%y\t%s\t%f\n' | sed 's/^f/File/; s/^d/Directory/; s/^l/Link/' | sort >/tmp/nfs-found
same /tmp/nfs-listed /tmp/nfs-found
passed "the listing of $(wc -l </tmp/nfs-found) names is find's"

noise /tmp/nfs-source 12M
start_ours copy /tmp/nfs-source "$url/big"
pull_cable_under_load
finish
same /tmp/nfs-source "$share/big"
grep -q 'connected again' /tmp/started || fail "the connection outlived the pull: $(cat /tmp/started)"
start_ours copy "$url/big" /tmp/nfs-back
pull_cable_under_load
finish
same /tmp/nfs-source /tmp/nfs-back
passed "a copy each way crosses a pulled cable"

# As in a crash, the server starts again without what it had only cached.
rm "$share/big"
echo 6000000 >"$OUT/card1.unplug-after"
start_ours copy /tmp/nfs-source "$url/big"
await test -e "$OUT/card1.unplugged"
[[ -s $share/big ]] || fail "nothing was written before the pull"
stop_server
: >"$share/big"
start_server
restore_cable
finish
grep -q 'writing again' /tmp/started || fail "the new write verifier went unnoticed: $(cat /tmp/started)"
same /tmp/nfs-source "$share/big"
passed "a copy is whole although the server restarted and lost its cache"

stop_server
kill "${daemons[@]}"
exportfs -ua
rm -r /tmp/nfs-* "${share:?}"/*
check_log ''
