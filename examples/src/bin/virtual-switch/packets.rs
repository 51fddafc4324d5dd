//! The little of IPv4, VXLAN and ARP that the switch reads and writes.

use core::fmt;
use core::net::Ipv4Addr;

use mlx_core::MacAddress;

const TCP: u8 = 6;
const UDP: u8 = 17;
/// The ethertype of ARP, and its header for IPv4 over Ethernet, as far as the last byte of the operation.
const ARP: [u8; 9] = [8, 6, 0, 1, 8, 0, 6, 4, 0];

type Station = (MacAddress, Ipv4Addr);

/// One direction of a conversation.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Flow {
    pub(crate) is_from_host: bool,
    pub(crate) protocol: u8,
    pub(crate) source: Ipv4Addr,
    pub(crate) destination: Ipv4Addr,
    pub(crate) ports: Option<[u16; 2]>,
}

fn at<const N: usize>(frame: &[u8], offset: usize) -> Option<[u8; N]> {
    frame.get(offset..)?.first_chunk().copied()
}

/// Where the IP header ends.
fn payload_start(frame: &[u8]) -> Option<usize> {
    Some(14 + 4 * usize::from(frame.get(14)? & 0xf))
}

impl Flow {
    /// That of an untagged IPv4 packet which is no fragment.
    pub(crate) fn of(frame: &[u8], is_from_host: bool) -> Option<Self> {
        let ([protocol], start) = (at(frame, 23)?, payload_start(frame)?);
        let half_word = |offset| at(frame, offset).map(u16::from_be_bytes);
        let ports = if matches!(protocol, TCP | UDP) {
            Some([half_word(start)?, half_word(start + 2)?])
        } else {
            None
        };
        let (source, destination) = (at::<4>(frame, 26)?.into(), at::<4>(frame, 30)?.into());
        let is_whole = half_word(12)? == 0x0800 && half_word(20)? & 0x3fff == 0;
        is_whole.then_some(Self { is_from_host, protocol, source, destination, ports })
    }
}

impl fmt::Display for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { protocol, source, destination, .. } = self;
        match self.ports {
            Some([from, to]) => write!(f, "protocol {protocol} from {source}:{from} to {destination}:{to}"),
            None => write!(f, "protocol {protocol} from {source} to {destination}"),
        }
    }
}

/// The frame inside, if this is a packet of that tunnel.
pub(crate) fn inner_frame(frame: &[u8], vni: u32, from: Ipv4Addr, to: Ipv4Addr) -> Option<&[u8]> {
    let (outer, vxlan) = (Flow::of(frame, false)?, payload_start(frame)? + 8);
    let is_ours = (outer.protocol, outer.source, outer.destination, outer.ports?[1]) == (UDP, from, to, 4789)
        && u32::from_be_bytes(at(frame, vxlan + 4)?) >> 8 == vni;
    frame.get(vxlan + 8..).filter(|inner| is_ours && inner.len() >= 14)
}

/// The sender of an ARP packet for this address, and whether it asks.
pub(crate) fn arp_to(frame: &[u8], address: Ipv4Addr) -> Option<(Station, bool)> {
    let sender = (MacAddress(at(frame, 22)?), at::<4>(frame, 28)?.into());
    (at(frame, 12)? == ARP && at(frame, 38)? == address.octets()).then_some((sender, frame[21] == 1))
}

pub(crate) fn arp(asks: bool, from: Station, to: Station) -> [u8; 42] {
    let (operation, [source, target]) = ([if asks { 1 } else { 2 }], [from.1, to.1].map(|it| it.octets()));
    let parts: [&[u8]; 8] = [&to.0.0, &from.0.0, &ARP, &operation, &from.0.0, &source, &to.0.0, &target];
    let mut bytes = parts.into_iter().flatten();
    core::array::from_fn(|_| bytes.next().copied().unwrap_or(0))
}
