//! Address handles, and the paths that their attributes describe.

use std::ffi::c_int;
use std::net::Ipv4Addr;
use std::ptr::NonNull;
use std::sync::Arc;

use mlx_core::rdma::{DatagramAddress, Endpoint, Gid, Path};

use super::object::{Object, destroy, share, thread_safe};
use super::query::own_gid;
use super::{Context, Pd};
use crate::abi::*;
use crate::boundary::{INVALID, Result, ensure, number, pointer, status};

const FIRST_MULTICAST_LID: u16 = 0xc000;

/// An `ibv_ah`.
#[repr(C)]
pub struct Ah {
    c: ibv_ah,
    pub(super) address: DatagramAddress,
    _pd: Arc<Pd>,
}

thread_safe!(Ah);

impl Object for Ah {
    fn place(&self) -> (*const Context, u32) {
        (self.c.context, self.c.handle)
    }
}

/// On RoCE this waits for the neighbour, as the kernel does.
pub(super) fn path(context: &Context, attributes: &ibv_ah_attr) -> Result<Path> {
    let (is_roce, is_global) = (context.adapter.network.is_some(), attributes.is_global != 0);
    let route = if is_global { attributes.grh } else { ibv_global_route::default() };
    ensure((is_global || !is_roce) && route.sgid_index == 0, INVALID)?;
    let gid = Gid(route.dgid.raw);
    let is_group = if is_roce { gid.ip().is_multicast() } else { attributes.dlid >= FIRST_MULTICAST_LID };
    let mut peer = if is_group { Endpoint::multicast(gid, 0, 0) } else { Endpoint::new(gid, 1) };
    if is_roce && !is_group {
        peer.mac = context.adapter.find_neighbour(gid.ip())?;
    }
    peer.lid = attributes.dlid;
    let mut path = Path::to(peer).global(is_global).traffic_class(route.traffic_class);
    path = path
        .flow_label(route.flow_label & 0xf_ffff)
        .service_level(attributes.sl & if is_roce { 7 } else { 15 });
    if is_roce {
        // As in Linux, the route's limit stands in for one that would pass no router.
        return Ok(if route.hop_limit > 1 { path.hop_limit(route.hop_limit) } else { path });
    }
    let lids = context.adapter.driver()?.addressed()?.1.lids();
    let source = lids.start() | u16::from(attributes.src_path_bits) & (lids.end() - lids.start());
    Ok(path.hop_limit(route.hop_limit).source_lid(source))
}

fn create(pd: &Pd, attributes: &ibv_ah_attr) -> Result<NonNull<Ah>> {
    ensure(attributes.port_num == 1, INVALID)?;
    let (context, path) = (pd.context(), path(pd.context(), attributes)?);
    let address = context.adapter.driver()?.addressed()?.1.destination(path)?;
    // SAFETY: it is the program's handle.
    let shared = unsafe { share(pd, context) }?.ok_or(INVALID)?;
    Ok(context.objects.insert(Ah {
        c: ibv_ah { context, pd, handle: context.objects.new_key() },
        address,
        _pd: shared,
    }))
}

/// The way back to the sender of a datagram, whose receive starts with `header`.
fn way_back(
    context: &Context,
    port: u8,
    completion: &ibv_wc,
    header: Option<&[u8; 40]>,
) -> Result<ibv_ah_attr> {
    let (dlid, src_path_bits) = (completion.slid, completion.dlid_path_bits);
    let mut back =
        ibv_ah_attr { dlid, sl: completion.sl, src_path_bits, port_num: port, ..Default::default() };
    if completion.wc_flags & IBV_WC_GRH == 0 {
        return Ok(back);
    }
    let (header, own) = (header.ok_or(INVALID)?, own_gid(context, port.into(), 0)?);
    let word = |at: usize| u32::from_be_bytes([header[at], header[at + 1], header[at + 2], header[at + 3]]);
    if context.adapter.network.is_some() {
        // The completion has the kind of header there.
        back.sl = 0;
    }
    if context.adapter.network.is_some() && own.ip().is_ipv4() {
        // An IPv4 header fills the last 20 bytes.
        (back.grh.traffic_class, back.grh.dgid.raw) =
            (header[21], Gid::from(Ipv4Addr::from_bits(word(32))).0);
    } else {
        (back.grh.traffic_class, back.grh.flow_label) = ((word(0) >> 20) as u8, word(0) & 0xf_ffff);
        back.grh.dgid.raw.copy_from_slice(&header[8..24]);
    }
    (back.is_global, back.grh.hop_limit) = (1, u8::MAX);
    Ok(back)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah(pd: &Pd, attributes: &ibv_ah_attr) -> *mut Ah {
    pointer(|| create(pd, attributes))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_init_ah_from_wc(
    context: &Context,
    port: u8,
    completion: &ibv_wc,
    header: Option<&[u8; 40]>,
    attributes: &mut ibv_ah_attr,
) -> c_int {
    status(|| way_back(context, port, completion, header).map(|back| *attributes = back))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah_from_wc(
    pd: &Pd,
    completion: &ibv_wc,
    header: Option<&[u8; 40]>,
    port: u8,
) -> *mut Ah {
    pointer(|| create(pd, &way_back(pd.context(), port, completion, header)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_ah(ah: *const Ah) -> c_int {
    // SAFETY: it is the program's handle.
    number(|| unsafe { destroy(ah) })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_resolve_eth_l2_from_gid(
    context: &Context,
    attributes: &ibv_ah_attr,
    mac: &mut [u8; 6],
    vlan: Option<&mut u16>,
) -> c_int {
    const NO_VLAN: u16 = 0xffff;
    vlan.into_iter().for_each(|vlan| *vlan = NO_VLAN);
    status(|| path(context, attributes).map(|path| *mac = path.peer().mac.0))
}
