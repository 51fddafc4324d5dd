//! Writing and reading the connection manager's messages.

use core::time::Duration;

use mlx_fabric::Mad;
use mlx_regs::connection::{ConnectMessage, ConnectPath, ConnectReply, ConnectRequest, LoadAlternatePath};
use mlx_regs::management::{Attribute, MadHeader, ManagementClass, Method};
use zerocopy::{Immutable, IntoBytes};

use crate::Error;
use crate::infiniband::management::OWN_QUEUE_KEY;
use crate::infiniband::{PERMISSIVE, Route, read};
use crate::rdma::{Endpoint, Gid, Path, RdmaError, SourceAddress};

pub(super) const CLASS_VERSION: u8 = 2;
/// How long either side waits for the other's message, about a second, and how often it tries again.
pub(super) const RESPONSE_TIMEOUT: u8 = 18;
pub(super) const RETRIES: u8 = 15;
/// The longest that a peer can make this side wait for one message: 69 seconds, which Linux asks for.
pub(super) const LONGEST_WAIT: u8 = 24;

pub(super) const fn time(code: u8) -> Duration {
    Duration::from_nanos(4096 << (code & 0x1f))
}

/// How long to wait before repeating a message, on a path with that timeout. All the repeats outlast the timeout.
pub(super) fn interval(timeout: u8) -> Duration {
    time(timeout.saturating_sub(3).clamp(RESPONSE_TIMEOUT, RESPONSE_TIMEOUT + 4))
}

pub(super) fn padded<const LEN: usize>(data: &[u8]) -> Result<[u8; LEN], Error> {
    RdmaError::check_count("bytes for the peer", data.len() as u64, LEN as u64)?;
    Ok(read(data))
}

pub(super) fn datagram(kind: ConnectMessage, tid: u64, body: &(impl IntoBytes + Immutable)) -> Mad {
    let mut header = MadHeader::ZERO;
    header.set_base_version(1).set_mgmt_class(ManagementClass::CONNECTION).set_class_version(CLASS_VERSION);
    header.set_method(Method::SEND).set_attr_id(Attribute(kind.0)).set_tid(tid);
    let mut mad = [0; _];
    mad.iter_mut()
        .zip(header.as_bytes().iter().chain(body.as_bytes()))
        .for_each(|(place, &byte)| *place = byte);
    mad
}

/// The path to the connection manager at the end of a route.
pub(super) fn to_manager(route: &Route) -> Path {
    let mut peer = Endpoint::new(route.gid, 1);
    peer.queue_key = OWN_QUEUE_KEY;
    route.to(peer)
}

/// A route from `own`, as a peer is told of it.
pub(super) fn path(own: &SourceAddress, route: &Route, timeout: u8) -> ConnectPath {
    let (mut path, is_local) = (ConnectPath::ZERO, route.hop_limit <= 1);
    let own_lid = if route.source_lid == 0 { own.lid } else { route.source_lid };
    let (own_lid, lid) = if is_local { (own_lid, route.lid) } else { (PERMISSIVE, PERMISSIVE) };
    path.set_subnet_local(is_local).set_local_port_lid(own_lid).set_remote_port_lid(lid);
    (*path.local_port_gid_mut(), *path.remote_port_gid_mut()) = (own.gid.0, route.gid.0);
    path.set_flow_label(route.flow_label)
        .set_traffic_class(route.traffic_class)
        .set_hop_limit(route.hop_limit);
    *path.set_sl(route.service_level).set_packet_rate(route.rate).set_local_ack_timeout(timeout)
}

/// The way back along a path that a peer has told of, in a message that came by `arrival`.
pub(super) fn route_back(path: &ConnectPath, arrival: &Route) -> Route {
    // RoCE, which has no LIDs, always passes routers.
    let is_local = path.subnet_local() && arrival.lid != 0;
    Route {
        gid: Gid(*path.local_port_gid()),
        lid: if is_local { path.local_port_lid() } else { arrival.lid },
        source_lid: if is_local { path.remote_port_lid() } else { arrival.source_lid },
        service_level: path.sl(),
        traffic_class: path.traffic_class(),
        flow_label: path.flow_label(),
        hop_limit: if is_local { 0 } else { path.hop_limit().max(2) },
        rate: path.packet_rate(),
        lifetime: path.local_ack_timeout().saturating_sub(1),
        ..*arrival
    }
}

/// Copies a path between a request and a proposal, which have its fields in different places.
macro_rules! copy_path {
    ($from:expr, $to:expr) => {{
        let (from, mut to) = ($from, $to);
        to.set_local_port_lid(from.local_port_lid()).set_remote_port_lid(from.remote_port_lid());
        (*to.local_port_gid_mut(), *to.remote_port_gid_mut()) =
            (*from.local_port_gid(), *from.remote_port_gid());
        to.set_flow_label(from.flow_label())
            .set_traffic_class(from.traffic_class())
            .set_hop_limit(from.hop_limit());
        to.set_packet_rate(from.packet_rate()).set_sl(from.sl()).set_subnet_local(from.subnet_local());
        *to.set_local_ack_timeout(from.local_ack_timeout())
    }};
}

pub(super) fn proposal(path: &ConnectPath) -> LoadAlternatePath {
    copy_path!(path, LoadAlternatePath::ZERO)
}

pub(super) fn proposed(proposal: &LoadAlternatePath) -> ConnectPath {
    copy_path!(proposal, ConnectPath::ZERO)
}

pub(super) fn reply(offer: &ConnectRequest, data: &[u8]) -> Result<ConnectReply, Error> {
    let mut reply = ConnectReply::ZERO;
    reply.set_local_qpn(offer.local_qpn()).set_starting_psn(offer.starting_psn()).set_srq(offer.srq());
    reply.set_responder_resources(offer.responder_resources()).set_initiator_depth(offer.initiator_depth());
    *reply.set_rnr_retry_count(offer.rnr_retry_count()).private_data_mut() = padded(data)?;
    Ok(reply)
}
