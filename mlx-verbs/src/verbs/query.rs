//! What the device and its port are.

use std::ffi::c_int;

use mlx_core::rdma::Gid;
use mlx_core::{Device, Operation};
use mlx_hal_linux::Sleep;

use super::Context;
use crate::abi::*;
use crate::boundary::{Errno, INVALID, Result, ensure, guarded, number, status};
use crate::platform::Platform;

const MELLANOX: u32 = 0x02c9;
const DEFAULT_PARTITION: u16 = 0xffff;

pub(super) fn most_completions(device: &Device<Platform>) -> u32 {
    (1 << device.info().general.log_max_cq_sz().min(22)) - 1
}

/// How many reads a queue pair can have under way, and how many it can answer.
pub(crate) fn most_reads(device: &Device<Platform>) -> (u8, u8) {
    let general = &device.info().general;
    (1 << general.log_max_ra_req_qp().min(7), 1 << general.log_max_ra_res_qp().min(7))
}

pub(crate) fn mtu_code(bytes: usize) -> u32 {
    bytes.clamp(256, 4096).ilog2() - 7
}

fn describe_device(context: &Context) -> Result<ibv_device_attr_ex> {
    let driver = context.adapter.driver()?;
    let (info, most, reads) =
        (driver.device.info(), driver.device.dynamic_capacity(), most_reads(&driver.device));
    let (general, guid) = (&info.general, context.adapter.guid.to_be());
    let power = |log: u8| 1u32 << log.min(30);
    let flags = IBV_DEVICE_PORT_ACTIVE_EVENT
        | IBV_DEVICE_SYS_IMAGE_GUID
        | IBV_DEVICE_RC_RNR_NAK_GEN
        | if general.xrc() { IBV_DEVICE_XRC } else { 0 };
    let mut device = ibv_device_attr {
        node_guid: guid,
        sys_image_guid: guid,
        max_mr_size: 1u64.checked_shl(general.log_max_mrw_sz().into()).unwrap_or(u64::MAX),
        page_size_cap: !0xfff,
        vendor_id: MELLANOX,
        vendor_part_id: info.device_id.into(),
        max_qp: power(general.log_max_qp()),
        max_qp_wr: most.sends as u32,
        device_cap_flags: flags,
        max_sge: most.send_spans.min(most.receive_spans) as u32,
        max_sge_rd: most.send_spans as u32,
        max_cq: power(general.log_max_cq()),
        max_cqe: most_completions(&driver.device),
        max_mr: power(general.log_max_mkey()),
        max_pd: power(general.log_max_pd()),
        max_qp_rd_atom: reads.1.into(),
        max_res_rd_atom: power(general.log_max_qp() + reads.1.ilog2() as u8),
        max_qp_init_rd_atom: reads.0.into(),
        atomic_cap: if driver.domain.has_host_order_atomics() { IBV_ATOMIC_HCA } else { 0 },
        max_mcast_grp: power(general.log_max_mcg()),
        max_mcast_qp_attach: general.max_qp_mcg(),
        max_total_mcast_qp_attach: power(general.log_max_mcg())
            .saturating_mul(general.max_qp_mcg())
            .min(i32::MAX as u32),
        max_ah: i32::MAX as u32,
        max_srq: power(general.log_max_rmp()),
        max_srq_wr: power(general.log_max_srq_sz().min(15)) - 1,
        max_srq_sge: most.receive_spans as u32 - 1,
        max_pkeys: if info.is_ethernet() { 1 } else { 128 << general.pkey_table_size().min(5) },
        local_ca_ack_delay: general.local_ca_ack_delay(),
        phys_port_cnt: 1,
        ..Default::default()
    };
    let version =
        format!("{}{}", info.firmware, if context.adapter.model.is_some() { " (a model)" } else { "" });
    device.fw_ver[..version.len()].copy_from_slice(version.as_bytes());
    Ok(ibv_device_attr_ex {
        orig_attr: device,
        device_cap_flags_ex: flags.into(),
        cq_mod_caps: match general.cq_moderation() {
            true => ibv_moderate_cq { cq_count: u16::MAX, cq_period: 4095 },
            false => ibv_moderate_cq::default(),
        },
        phys_port_cnt_ex: 1,
        ..Default::default()
    })
}

/// The codes of a width and a lane's speed, which on Ethernet only multiply to the same, as in Linux.
fn lanes(speed_mbps: u32, width: Option<u8>) -> (u8, u8) {
    let width = width.unwrap_or(if matches!(speed_mbps, 1..40_000 | 50_000) { 1 } else { 4 });
    let speed = match speed_mbps / u32::from(width.max(1)) {
        0 | 10_000..14_000 => 4,
        1..5_000 => 1,
        5_000..10_000 => 2,
        14_000..25_000 => 16,
        25_000..50_000 => 32,
        50_000..100_000 => 64,
        _ => 128,
    };
    let width = match width {
        2 => 16,
        4 => 2,
        8 => 4,
        12 => 8,
        _ => 1,
    };
    (width, speed)
}

fn describe_port(context: &Context, port: u8) -> Result<ibv_port_attr> {
    const DISABLED: u8 = 3;
    const POLLING: u8 = 2;
    const LINK_UP: u8 = 5;
    ensure(port == 1, INVALID)?;
    let mut driver = context.adapter.driver()?;
    let general = driver.device.info().general;
    let mut described = ibv_port_attr {
        max_mtu: mtu_code(4096),
        gid_tbl_len: 1,
        max_msg_sz: 1 << general.log_max_msg().min(30),
        ..Default::default()
    };
    if context.adapter.network.is_some() {
        let (device, address) = driver.addressed()?;
        let link = device.link().wait(&mut Sleep)?;
        (described.state, described.phys_state) =
            if link.up { (IBV_PORT_ACTIVE, LINK_UP) } else { (IBV_PORT_DOWN, DISABLED) };
        (described.active_width, described.active_speed) = lanes(link.speed_mbps.unwrap_or(0), None);
        (described.active_mtu, described.pkey_tbl_len) = (mtu_code(address.mtu()), 1);
        described.port_cap_flags = IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS;
        (described.link_layer, described.flags) = (IBV_LINK_LAYER_ETHERNET as u8, IBV_QPF_GRH_REQUIRED as u8);
    } else {
        let port = driver.device.infiniband_port().wait(&mut Sleep)?;
        (described.state, described.phys_state) =
            (port.state.0.into(), if port.width == 0 { POLLING } else { LINK_UP });
        (described.active_width, described.active_speed) = lanes(port.speed_mbps, Some(port.width));
        (described.active_mtu, described.pkey_tbl_len) =
            (mtu_code(port.mtu.into()), 128 << general.pkey_table_size().min(5));
        (described.lid, described.lmc, described.sm_lid, described.sm_sl) =
            (port.lid, port.lmc, port.manager_lid, port.manager_level);
        described.max_vl_num =
            if port.virtual_lanes == 15 { 5 } else { port.virtual_lanes.max(1).ilog2() as u8 + 1 };
        described.link_layer = IBV_LINK_LAYER_INFINIBAND as u8;
    }
    Ok(described)
}

pub(super) fn own_gid(context: &Context, port: u32, index: u32) -> Result<Gid> {
    ensure((port, index) == (1, 0), INVALID)?;
    match context.adapter.network {
        Some((ip, _)) => Ok(ip.into()),
        None => Ok(context.adapter.driver()?.device.infiniband_port().wait(&mut Sleep)?.gid),
    }
}

fn gid_entry(context: &Context, port: u32, index: u32) -> Result<ibv_gid_entry> {
    let gid_type = if context.adapter.network.is_some() { IBV_GID_TYPE_ROCE_V2 } else { IBV_GID_TYPE_IB };
    let gid = ibv_gid { raw: own_gid(context, port, index)?.0 };
    Ok(ibv_gid_entry { gid, gid_index: index, port_num: port, gid_type, ndev_ifindex: 0 })
}

fn partitions(context: &Context, port: u8) -> Result<Vec<u16>> {
    ensure(port == 1, INVALID)?;
    match context.adapter.network {
        Some(_) => Ok(vec![DEFAULT_PARTITION]),
        None => Ok(context.adapter.driver()?.device.partition_table().wait(&mut Sleep)?.collect()),
    }
}

/// Fills a structure whose size depends on the program's headers.
///
/// # Safety
///
/// `to` is valid for writes of `size` bytes.
unsafe fn write_sized<T>(value: &T, to: *mut u8, size: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        to.write_bytes(0, size);
        to.copy_from_nonoverlapping(std::ptr::from_ref(value).cast(), size.min(size_of::<T>()));
    }
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn ibv_query_device(context: &Context, device: &mut ibv_device_attr) -> c_int {
    number(|| describe_device(context).map(|described| *device = described.orig_attr))
}

pub(super) unsafe extern "C" fn query_device_ex(
    context: &Context,
    _: *const u32,
    to: *mut u8,
    size: usize,
) -> c_int {
    // SAFETY: the header passes its structure's size.
    number(|| describe_device(context).map(|described| unsafe { write_sized(&described, to, size) }))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn ibv_query_port(context: &Context, port: u8, to: &mut ibv_port_attr) -> c_int {
    number(|| describe_port(context, port).map(|described| *to = described))
}

pub(super) unsafe extern "C" fn query_port(context: &Context, port: u8, to: *mut u8, size: usize) -> c_int {
    // SAFETY: the header passes its structure's size.
    number(|| describe_port(context, port).map(|described| unsafe { write_sized(&described, to, size) }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid(context: &Context, port: u8, index: u32, gid: &mut [u8; 16]) -> c_int {
    status(|| own_gid(context, port.into(), index).map(|own| *gid = own.0))
}

#[unsafe(no_mangle)]
extern "C" fn _ibv_query_gid_ex(
    context: &Context,
    port: u32,
    index: u32,
    to: &mut ibv_gid_entry,
    flags: u32,
) -> c_int {
    number(|| {
        ensure(flags == 0, INVALID).and_then(|()| gid_entry(context, port, index)).map(|entry| *to = entry)
    })
}

#[unsafe(no_mangle)]
extern "C" fn _ibv_query_gid_table(
    context: &Context,
    to: Option<&mut ibv_gid_entry>,
    room: usize,
    flags: u32,
) -> isize {
    let filled = guarded(|| {
        *to.filter(|_| room != 0 && flags == 0).ok_or(INVALID)? = gid_entry(context, 1, 0)?;
        Ok(1)
    });
    filled.unwrap_or_else(|error| -error.raise() as isize)
}

/// rdma-core's own programs use this. Its 1 stands for RoCE v2, and 0 for the others.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid_type(context: &Context, port: u8, index: u32, kind: &mut u32) -> c_int {
    status(|| {
        gid_entry(context, port.into(), index).map(|it| *kind = (it.gid_type == IBV_GID_TYPE_ROCE_V2).into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_pkey(context: &Context, port: u8, index: u32, key: &mut u16) -> c_int {
    status(|| partitions(context, port)?.get(index as usize).map(|found| *key = found.to_be()).ok_or(INVALID))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_pkey_index(context: &Context, port: u8, key: u16) -> c_int {
    let found = guarded(|| {
        partitions(context, port)?.iter().position(|it| it.to_be() == key).ok_or(Errno(libc::ENOENT))
    });
    found.map_err(Errno::raise).map_or(-1, |index| index as c_int)
}

/// It has none of the direct verbs' capabilities. perftest 25.01 asks every device, and gives up if the call fails.
#[unsafe(no_mangle)]
extern "C" fn mlx5dv_query_device(_: &Context, found: &mut mlx5dv_context) -> c_int {
    *found = mlx5dv_context::default();
    0
}
