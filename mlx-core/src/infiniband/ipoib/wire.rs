//! IPoIB's packets (RFC 4391): its header, its groups' addresses, and ARP and neighbour discovery on its link.
//! Also what connected mode (RFC 4755) tells the connection manager.

use core::fmt;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::ethernet::discovery::{self, Discovery};
use crate::rdma::Gid;

/// An EtherType, and two reserved bytes.
pub(super) const HEADER: usize = 4;
const IPV4: [u8; 2] = [0x08, 0x00];
const ARP: [u8; 2] = [0x08, 0x06];
const IPV6: [u8; 2] = [0x86, 0xdd];
/// InfiniBand's hardware type, IPv4, and the lengths of their addresses.
const ARP_KINDS: [u8; 6] = [0, 32, 0x08, 0x00, 20, 4];
/// The flag in a link address that stands for RC connections.
const CONNECTED: u32 = 1 << 31;

/// An interface's address on the link: its queue pair and its port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct LinkAddress {
    /// The number of its queue pair.
    pub queue_pair: u32,
    /// Its port's address.
    pub gid: Gid,
    /// Whether it takes connections.
    pub is_connected: bool,
}

/// As `ip link` shows it.
impl fmt::Display for LinkAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hardware = Hardware::from(*self);
        let mut bytes = hardware.as_bytes().iter().enumerate();
        bytes.try_for_each(|(index, byte)| write!(f, "{}{byte:02x}", if index == 0 { "" } else { ":" }))
    }
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Hardware {
    /// Its top byte has flags.
    queue_pair: U32,
    gid: [u8; 16],
}

impl From<LinkAddress> for Hardware {
    fn from(address: LinkAddress) -> Self {
        let flags = if address.is_connected { CONNECTED } else { 0 };
        Self { queue_pair: (flags | address.queue_pair).into(), gid: address.gid.0 }
    }
}

impl From<Hardware> for LinkAddress {
    fn from(hardware: Hardware) -> Self {
        let word = hardware.queue_pair.get();
        Self { queue_pair: word & 0xff_ffff, gid: Gid(hardware.gid), is_connected: word & CONNECTED != 0 }
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Arp {
    kinds: [u8; 6],
    operation: U16,
    sender: Hardware,
    sender_ip: [u8; 4],
    target: Hardware,
    target_ip: [u8; 4],
}

/// A link address as neighbour discovery carries it.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Padded {
    padding: [u8; 2],
    address: Hardware,
}

/// What has arrived.
pub(super) enum Packet {
    Ip,
    /// Who has `target`? An interface that checks whether its own address is free has no `from`.
    Question {
        target: IpAddr,
        from: Option<IpAddr>,
        link: Option<LinkAddress>,
    },
    Answer {
        ip: IpAddr,
        link: LinkAddress,
    },
}

pub(super) fn parse(datagram: &[u8]) -> Option<Packet> {
    let (&[high, low, _, _], packet) = datagram.split_first_chunk()?;
    match ([high, low], packet.first()? >> 4) {
        (ARP, _) => parse_arp(Arp::read_from_prefix(packet).ok()?.0),
        (IPV6, 6) if discovery::is_discovery(packet) => parse_discovery(packet),
        (IPV4, 4) | (IPV6, 6) => Some(Packet::Ip),
        _ => None,
    }
}

fn parse_arp(arp: Arp) -> Option<Packet> {
    let (ip, link) = (IpAddr::from(arp.sender_ip), arp.sender.into());
    match (arp.kinds, arp.operation.get()) {
        (ARP_KINDS, 1) => {
            let from = Some(ip).filter(|ip| !ip.is_unspecified());
            Some(Packet::Question { target: arp.target_ip.into(), from, link: Some(link) })
        }
        (ARP_KINDS, 2) => Some(Packet::Answer { ip, link }),
        _ => None,
    }
}

fn parse_discovery(packet: &[u8]) -> Option<Packet> {
    let Discovery { is_question, source, target, link, .. } = discovery::parse(packet)?;
    let link = link.map(Padded::read_from_bytes).transpose().ok()?.map(|padded| padded.address.into());
    let (target, from) = (target.into(), Some(IpAddr::V6(source)).filter(|ip| !ip.is_unspecified()));
    Some(if is_question {
        Packet::Question { target, from, link }
    } else {
        Packet::Answer { ip: target, link: link? }
    })
}

/// A question or an answer, with its header. Neighbour discovery's are the longer.
pub(super) type Message = heapless::Vec<u8, { HEADER + 88 }>;

fn message(kind: [u8; 2], packet: &[u8]) -> Message {
    kind.iter().chain(&[0; 2]).chain(packet).copied().collect()
}

/// Asks who has `other`, or with `answer` tells it, at that address, who has `own`. Both are of one IP version.
pub(super) fn discovery(
    own: IpAddr,
    link: LinkAddress,
    other: IpAddr,
    answer: Option<Option<LinkAddress>>,
) -> Message {
    match (own, other) {
        (IpAddr::V4(own), IpAddr::V4(other)) => {
            let arp = Arp {
                kinds: ARP_KINDS,
                operation: (1 + u16::from(answer.is_some())).into(),
                sender: link.into(),
                sender_ip: own.octets(),
                target: answer.flatten().map(Hardware::from).unwrap_or_default(),
                target_ip: other.octets(),
            };
            message(ARP, arp.as_bytes())
        }
        (own, other) => {
            let [own, other] = [own, other].map(|ip| Ipv6Addr::from(Gid::from(ip).0));
            let link = Padded { padding: [0; 2], address: link.into() };
            message(IPV6, &discovery::packet(own, link.as_bytes(), other, answer.is_some()))
        }
    }
}

/// Writes the header before an IP packet, and returns the packet's destination.
pub(super) fn frame(datagram: &mut [u8]) -> Option<IpAddr> {
    let (header, packet) = datagram.split_first_chunk_mut::<HEADER>()?;
    let ([high, low], destination) = match packet.first()? >> 4 {
        4 => (IPV4, IpAddr::from(*packet.get(16..)?.first_chunk::<4>()?)),
        6 => (IPV6, IpAddr::from(*packet.get(24..)?.first_chunk::<16>()?)),
        _ => return None,
    };
    *header = [high, low, 0, 0];
    Some(destination)
}

/// The service id at which an interface takes connections.
pub(super) fn service(link: LinkAddress) -> u64 {
    1 << 60 | u64::from(link.queue_pair)
}

/// The private data of a request or a reply: the sender's queue pair, and the size of its buffers.
pub(super) fn greeting(own: LinkAddress, buffer: usize) -> [u8; 8] {
    (u64::from(own.queue_pair) << 32 | buffer as u64).to_be_bytes()
}

/// The interface that has sent a greeting from that port.
pub(super) fn greeter(greeting: &[u8], gid: Gid) -> Option<LinkAddress> {
    let queue_pair = U32::from_bytes(*greeting.first_chunk()?) | CONNECTED;
    Some(Hardware { queue_pair, gid: gid.0 }.into())
}

/// The longest message that the sender of a greeting takes, unless that leaves no room for a packet.
pub(super) fn longest_message(greeting: &[u8]) -> Option<usize> {
    Some(u64::from_be_bytes(*greeting.first_chunk()?) as u32 as usize).filter(|&longest| longest > HEADER)
}

/// A partition's group for a multicast address, or for IPv4's broadcast.
pub(super) fn group_of(address: IpAddr, partition: u16) -> Gid {
    let (signature, rest): (u128, _) = match address {
        IpAddr::V4(Ipv4Addr::BROADCAST) => (0x401b, u32::MAX.into()),
        IpAddr::V4(address) => (0x401b, u128::from(address.to_bits() & 0x0fff_ffff)),
        IpAddr::V6(address) => (0x601b, address.to_bits() << 48 >> 48),
    };
    Gid((0xff12 << 112 | signature << 96 | u128::from(partition) << 80 | rest).to_be_bytes())
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::string::ToString;

    use super::*;

    #[test]
    fn groups_have_the_addresses_of_rfc_4391() {
        for (address, group) in [
            ("255.255.255.255", "ff12:401b:ffff::ffff:ffff"),
            ("224.0.0.2", "ff12:401b:ffff::2"),
            ("ff02::2", "ff12:601b:ffff::2"),
            ("ff02::1:ff12:3456", "ff12:601b:ffff::1:ff12:3456"),
        ] {
            assert_eq!(address.parse().map(|ip| group_of(ip, 0xffff).to_string()).as_deref(), Ok(group));
        }
        assert_eq!(group_of(Ipv4Addr::BROADCAST.into(), 0x8002).to_string(), "ff12:401b:8002::ffff:ffff");
    }
}
