//! ARP (RFC 826) and neighbour discovery (RFC 4861) on Ethernet.

use core::net::{IpAddr, Ipv6Addr};

use zerocopy::big_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::MacAddress;
use crate::ethernet::discovery::{self, Discovery};
use crate::ethernet::headers::{ARP, CUSTOMER_TAG, IPV6};
use crate::rdma::{Endpoint, Gid};

/// Ethernet's hardware type, IPv4, and the lengths of their addresses.
const ARP_KINDS: [u8; 6] = [0, 1, 0x08, 0x00, 6, 4];

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Arp {
    kinds: [u8; 6],
    operation: U16,
    sender: [u8; 6],
    sender_ip: [u8; 4],
    target: [u8; 6],
    target_ip: [u8; 4],
}

/// A station. One that checks whether its own address is free has an unspecified IP address.
pub(crate) type Station = (IpAddr, MacAddress);

/// What a frame says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Heard {
    /// The VLAN's id, or 0.
    pub(crate) vlan: u16,
    /// Who asks, or whom the answer is about.
    pub(crate) station: Station,
    /// For a question, the address that is looked for.
    pub(crate) wanted: Option<IpAddr>,
    /// Whether it replaces a MAC address that is known.
    pub(crate) overrides: bool,
}

/// Reads a frame of ARP or neighbour discovery.
pub(crate) fn parse(frame: &[u8]) -> Option<Heard> {
    let (&[.., a, b, c, d, e, f], mut rest) = frame.split_first_chunk::<12>()?;
    let mut half_word = || Some(u16::from_be_bytes(*rest.split_off(..2)?.first_chunk()?));
    let (vlan, kind) = match half_word()? {
        CUSTOMER_TAG => (half_word()? & 0xfff, half_word()?),
        kind => (0, kind),
    };
    let (station, wanted, overrides) = match kind {
        ARP => {
            let (arp, _) = Arp::read_from_prefix(rest).ok()?;
            (arp.kinds == ARP_KINDS && matches!(arp.operation.get(), 1 | 2)).then_some(())?;
            ((arp.sender_ip.into(), arp.sender), (arp.operation == 1).then(|| arp.target_ip.into()), true)
        }
        IPV6 => {
            let Discovery { is_question, source, target, link, overrides } = discovery::parse(rest)?;
            let mac = link.map_or(Some([a, b, c, d, e, f]), |link| link.try_into().ok())?;
            (
                (if is_question { source } else { target }.into(), mac),
                is_question.then(|| target.into()),
                overrides,
            )
        }
        _ => return None,
    };
    let station: Station = (station.0, MacAddress(station.1));
    (station.1.is_unicast() && !station.0.is_multicast()).then_some(Heard {
        vlan,
        station,
        wanted,
        overrides,
    })
}

pub(super) type Frame = heapless::Vec<u8, 96>;

/// The Ethernet group that is asked for an IPv6 address.
pub(super) fn group_of(address: Ipv6Addr) -> MacAddress {
    Endpoint::multicast(discovery::solicited_node(address).into(), 0, 0).mac
}

/// Asks who has `other`, or with its MAC address, tells it who has `own`. Both are of one IP version.
pub(super) fn frame(vlan: u16, own: Station, other: IpAddr, asker: Option<MacAddress>) -> Frame {
    let start = |to: MacAddress, kind: u16| {
        let tag = [CUSTOMER_TAG, vlan].into_iter().filter(move |_| vlan != 0);
        to.0.into_iter().chain(own.1.0).chain(tag.chain([kind]).flat_map(u16::to_be_bytes))
    };
    if let (IpAddr::V4(own_ip), IpAddr::V4(other)) = (own.0, other) {
        let arp = Arp {
            kinds: ARP_KINDS,
            operation: (1 + u16::from(asker.is_some())).into(),
            sender: own.1.0,
            sender_ip: own_ip.octets(),
            target: asker.map_or([0; 6], |mac| mac.0),
            target_ip: other.octets(),
        };
        return start(asker.unwrap_or(MacAddress::BROADCAST), ARP)
            .chain(arp.as_bytes().iter().copied())
            .collect();
    }
    let [own_ip, other] = [own.0, other].map(|ip| Ipv6Addr::from(Gid::from(ip).0));
    let (to, other) = match asker {
        None => (group_of(other), other),
        Some(_) if other.is_unspecified() => (MacAddress([0x33, 0x33, 0, 0, 0, 1]), discovery::ALL_NODES),
        Some(mac) => (mac, other),
    };
    start(to, IPV6).chain(discovery::packet(own_ip, &own.1.0, other, asker.is_some())).collect()
}
