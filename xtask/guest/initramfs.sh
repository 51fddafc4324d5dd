#!/busybox sh
# shellcheck shell=sh
# The guest's first program. It mounts the Debian tree, with changes kept in memory, and the folder that
# the host shares for this run.
set -eu
for module in /modules/*; do
    /busybox insmod "$module"
done
/busybox mkdir -p /tree /changes /new
options=trans=virtio,version=9p2000.L,msize=512000,access=any
/busybox mount -t 9p -o "$options,ro,cache=loose" tree /tree
/busybox mount -t tmpfs -o mode=755 changes /changes
/busybox mkdir /changes/upper /changes/work
/busybox mount -t overlay -o lowerdir=/tree,upperdir=/changes/upper,workdir=/changes/work root /new
# A kernel other than the tree's brings its own modules.
if ! [ -d "/new/usr/lib/modules/$(/busybox uname -r)" ]; then
    /busybox mount -t 9p -o "$options,ro,cache=loose" modules /new/usr/lib/modules
fi
/busybox mkdir -p /new/mnt/in /new/mnt/out
/busybox mount -t 9p -o "$options,ro,cache=loose" in /new/mnt/in
/busybox mount -t 9p -o "$options" out /new/mnt/out
exec /busybox switch_root /new /bin/bash /mnt/in/init.sh
