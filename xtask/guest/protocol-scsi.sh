#!/bin/bash
# Our SRP and iSER initiators, through `mlx copy`, against Linux's target (LIO).
set -euo pipefail
# shellcheck source=xtask/guest/protocol-helpers.sh
. protocol-helpers.sh

lio=/sys/kernel/config/target
disks=(fileio_0/{cached,plain,read-only} iblock_0/slow)
mkdir /tmp/scsi
cd /tmp/scsi

# store NAME SETTINGS [BLOCK_SIZE]
store() {
    local store=$lio/core/fileio_0/$1
    mkdir -p "$store"
    echo "$2" >"$store/control"
    echo "${3:-512}" >"$store/attrib/block_size"
    echo "mlx-$1" >"$store/wwn/vpd_unit_serial"
    echo 1 >"$store/enable"
}

# LUN 0 keeps writes in a loop device's page cache, so that only a flush or FUA brings them to the file `cached`.
# LUN 1 has blocks of 4 KiB and no cache, and so refuses FUA. LUN 3's writes hang while $FROZEN is frozen.
make_stores() {
    make_slow_disk
    modprobe -a target_core_mod target_core_file target_core_iblock
    echo 0 >/proc/sys/vm/dirty_writeback_centisecs
    truncate -s 6M cached
    truncate -s 1M plain
    noise read-only 260K
    loop=$(losetup --find --show cached)
    store cached "fd_dev_name=$loop,fd_buffered_io=1"
    store plain "fd_dev_name=$PWD/plain,fd_dev_size=$((1 << 20))" 4096
    store read-only "fd_dev_name=$PWD/read-only,fd_dev_size=$((260 << 10))"

    mkdir -p "$lio/core/${disks[3]}"
    echo "udev_path=$slow" >"$lio/core/${disks[3]}/control"
    echo 1 >"$lio/core/${disks[3]}/enable"
}

# offer GROUP INITIATOR: a portal group with all LUNs, which admits that initiator alone.
offer() {
    local lun
    for lun in "${!disks[@]}"; do
        mkdir -p "$1/lun/lun_$lun" "$1/acls/$2/lun_$lun"
        ln -s "$lio/core/${disks[lun]}" "$1/lun/lun_$lun/store"
        ln -s "$1/lun/lun_$lun" "$1/acls/$2/lun_$lun/mapped"
    done
    echo 1 >"$1/acls/$2/lun_2/write_protect"
    echo 1 >"$1/enable"
}

# copies NAME URL [OPTION...]: URL lacks the LUN.
copies() {
    # It ends inside a block, whose rest must stay as it is.
    noise sent 700001
    cp plain expected
    dd if=sent of=expected conv=notrunc status=none
    ours copy sent "$2/1" "${@:3}"
    same expected plain
    ours copy "$2/1" received "${@:3}"
    same plain received
    passed "$1 writes and reads every byte of a disk without a cache"
}

# withstands NAME URL [OPTION...]
withstands() {
    noise sent 6M
    start_ours copy sent "$2/0" "${@:3}"
    pull_cable_under_load 1000000
    finish
    same sent cached
    passed "$1 writes across a pulled cable, and all of it has left the target's cache"

    start_ours copy "$2/0" received "${@:3}"
    pull_cable_under_load 1000000
    finish
    same sent received
    passed "$1 reads across a pulled cable"

    ours copy "$2/2" received "${@:3}"
    same read-only received
    noise sent 4K
    refused 'read-only' ours copy sent "$2/2" "${@:3}"
    refused 'no such LUN' ours copy "$2/7" received "${@:3}"
    same read-only received
}

# uses_local_devices URL OPTION...
uses_local_devices() {
    local node
    noise local-disk 1M
    cp local-disk expected
    node=$(losetup --find --show local-disk)
    ours copy "$node" "$1/1" "${@:2}"
    same expected plain
    dd if=read-only of=expected conv=notrunc status=none
    ours copy "$1/2" "$node" "${@:2}"
    same expected local-disk
    refused 'has only|too small' ours copy "$1/0" "$node" "${@:2}"
    refused 'busy|mounted' ours copy "$1/2" "$(findmnt --noheadings --output SOURCE $FROZEN)" "${@:2}"
    losetup --detach "$node"
    same expected local-disk
    passed "a local block device is read and written, unless it is too small or mounted"
}

# resets_after_a_hang URL OPTION...: a write hangs for longer than the initiator waits.
resets_after_a_hang() {
    local resets=$lio/core/${disks[3]}/statistics/scsi_tgt_dev/resets logins before
    logins=$(dmesg | grep -c 'Received SRP_LOGIN_REQ')
    noise sent 4K
    fsfreeze --freeze $FROZEN
    start_ours copy sent "$1/3" "${@:2}"
    await is_hanging
    before=$(<"$resets")
    await has_logged $((logins + 2)) 'Received SRP_LOGIN_REQ'
    sleep 5
    fsfreeze --unfreeze $FROZEN
    finish
    (($(<"$resets") > before)) || fail "the unit was not reset"
    before=$(<"$resets")
    ours copy "$1/3" received --bytes 4096 "${@:2}"
    same sent received
    (($(<"$resets") == before)) || fail "a reader reset the unit"
    passed "SRP resets a unit whose write hangs, and writes again"
}

# outlasts_an_earlier_program URL OPTION...: the earlier one ends while its write hangs.
outlasts_an_earlier_program() {
    local logins writes
    noise stale 4K
    noise sent 4K
    fsfreeze --freeze $FROZEN
    start_ours copy stale "$1/3" "${@:2}"
    await is_hanging
    kill -TERM "$started"
    wait "$started" || true
    logins=$(dmesg | grep -c 'Received SRP_LOGIN_REQ')
    start_ours copy sent "$1/3" "${@:2}"
    await has_logged $((logins + 1)) 'Received SRP_LOGIN_REQ'
    sleep 8
    writes=$(hanging_writes)
    fsfreeze --unfreeze $FROZEN
    finish
    ((writes == 1)) || fail "$writes writes were in the store at once"
    ours copy "$1/3" received --bytes 4096 "${@:2}"
    same sent received
    passed "SRP writes only after an earlier program's write has ended"
}

over_srp() {
    modprobe ib_srpt
    local guid gid name=00000000000000010000000000000002
    guid=$(</sys/module/ib_srpt/parameters/srpt_service_guid)
    gid=$(<"/sys/class/infiniband/$DEVICE/ports/1/gids/0")
    local group=$lio/srpt/0x${gid//:/}/tpgt_1 url=srp://$THEIRS:5555/$guid
    mkdir -p "$group"
    echo 5555 >"$lio/srpt/discovery_auth/rdma_cm_port"
    # With the default, ib_srpt first asks for a larger send queue than mlx5_ib allows, which that logs.
    echo 512 >"$group/attrib/srp_sq_size"
    offer "$group" "0x$name"

    copies SRP "$url" --initiator "$name"
    uses_local_devices "$url" --initiator "$name"
    withstands SRP "$url" --initiator "$name"
    resets_after_a_hang "$url" --initiator "$name"
    outlasts_an_earlier_program "$url" --initiator "$name"
    [[ $SETTING != infiniband ]] || copies "SRP by service id" "srp://[$gid]/$guid" --initiator "$name"
    refused 'another port identifier' ours copy "srp://$THEIRS:5555/0000000000000009/0" received --initiator "$name"

    # The refusal tells the default name, which must then be the one to admit.
    refused 'as ([0-9a-f]{32}).*does not admit' ours copy "$url/2" received
    local mapping=$group/acls/0x${BASH_REMATCH[1]}/lun_2
    mkdir -p "$mapping"
    ln -s "$group/lun/lun_2" "$mapping/mapped"
    ours copy "$url/2" received
    echo 0 >"$group/enable"
}

# chap FILE NAME SECRET [TARGET'S_NAME SECRET]
chap() { printf 'username = %s\npassword = %s\n%s\n%s\n' "$2" "$3" "${4:+username_in = $4}" "${5:+password_in = $5}" >"$1"; }

over_iser() {
    modprobe -a iscsi_target_mod ib_isert md5 crc32c
    local target=iqn.2000-01.invalid.linux:disks name=iqn.2000-01.invalid.mlx:$OURS
    local group=$lio/iscsi/$target/tpgt_1 url=iser://$THEIRS/$target
    mkdir -p "$group/np/$THEIRS:3260"
    echo 1 >"$group/np/$THEIRS:3260/iser"
    echo 0 >"$group/attrib/authentication"
    offer "$group" "$name"
    # A window of 4 commands is smaller than our depth.
    echo 4 >"$group/acls/$name/cmdsn_depth"

    # ib_isert disconnects at once after a refusal, which Soft-RoCE may not have sent by then.
    local hung_up=
    [[ $SETTING != soft-roce ]] || hung_up='|hung up during the login'

    copies iSER "$url"
    refused "does not admit$hung_up" ours copy "$url/2" received --initiator "$name-other"
    refused "no iSCSI target of that name$hung_up" ours copy "$url-other/2" received

    echo 1 >"$group/attrib/authentication"
    local auth=$group/acls/$name/auth
    echo -n ours >"$auth/userid"
    echo -n 'the first secret' >"$auth/password"
    echo -n theirs >"$auth/userid_mutual"
    echo -n 'the second secret' >"$auth/password_mutual"
    chap one-way ours 'the first secret'
    chap mutual ours 'the first secret' theirs 'the second secret'
    chap wrong ours 'not the first secret'
    chap impostor ours 'the first secret' theirs 'not the second secret'
    refused 'CHAP name or secret' ours copy "$url/2" received
    refused "CHAP name or secret$hung_up" ours copy "$url/2" received --chap wrong
    refused 'did not prove' ours copy "$url/2" received --chap impostor
    ours copy "$url/2" received --chap one-way
    withstands "iSER with mutual CHAP" "$url" --chap mutual

    # Pings are left untested. Linux sends none over iSER, and ib_isert crashes if it is made to.
    echo 0 >"$group/enable"
}

make_stores
over_srp
over_iser
refusals='NON_EXISTENT_LUN|invalid target port identifier|not authorized|Unable to locate Target IQN|negotiation failed'
outage='transport retry counter exceeded|non-flush error status'
check_log "db_root: cannot open|$refusals|DataOut timeout|$outage"
rm sent received expected
