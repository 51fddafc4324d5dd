//! IPv6's neighbour solicitations and advertisements (RFC 4861), on any link.

use core::net::Ipv6Addr;

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::checksum::{fold, sum};
use super::headers::{ICMPV6, IPV6_HEADER};

const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const SOLICITED: u8 = 0x40;
const OVERRIDE: u8 = 0x20;
pub(crate) const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

/// An IPv6 header, and a solicitation or advertisement up to its options.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Start {
    version: U32,
    length: U16,
    next: u8,
    hops: u8,
    source: [u8; 16],
    destination: [u8; 16],
    kind: u8,
    code: u8,
    checksum: U16,
    flags: [u8; 4],
    target: [u8; 16],
}

pub(crate) struct Discovery<'a> {
    pub(crate) is_question: bool,
    pub(crate) source: Ipv6Addr,
    pub(crate) target: Ipv6Addr,
    /// The option with the asker's link address, or the target's, after its type and length.
    pub(crate) link: Option<&'a [u8]>,
    /// Whether that replaces a link address that is known.
    pub(crate) overrides: bool,
}

/// The sum of an IPv6 packet's ICMP message and pseudo-header.
fn icmp_sum(packet: &[u8]) -> u16 {
    let from_addresses = packet.get(8..).unwrap_or_default();
    fold(sum(from_addresses) + from_addresses.len().saturating_sub(32) as u64 + u64::from(ICMPV6))
}

/// Whether an IPv6 packet claims to be one of the two.
pub(crate) fn is_discovery(packet: &[u8]) -> bool {
    matches!(
        Start::read_from_prefix(packet),
        Ok((Start { next: ICMPV6, kind: SOLICITATION | ADVERTISEMENT, .. }, _))
    )
}

pub(crate) fn parse(packet: &[u8]) -> Option<Discovery<'_>> {
    let (start, _) = Start::read_from_prefix(packet).ok().filter(|_| is_discovery(packet))?;
    let packet = packet.get(..IPV6_HEADER + usize::from(start.length.get()))?;
    (start.version.get() >> 28 == 6 && start.hops == 255 && start.code == 0 && icmp_sum(packet) == 0xffff)
        .then_some(())?;
    let (mut options, mut link) = (packet.get(size_of::<Start>()..)?, None);
    while let [kind, length @ 1..=255, ..] = *options {
        let option = options.split_off(..usize::from(length) * 8)?;
        if kind == 1 + start.kind - SOLICITATION {
            link = option.get(2..);
        }
    }
    let (is_question, source, target) =
        (start.kind == SOLICITATION, start.source.into(), start.target.into());
    let overrides = link.is_some() && (is_question || start.flags[0] & OVERRIDE != 0);
    options.is_empty().then_some(Discovery { is_question, source, target, link, overrides })
}

/// Asks who has `other`, or answers it who has `own`. `link` is 6 or 22 bytes, and so fills its option.
pub(crate) fn packet(own: Ipv6Addr, link: &[u8], other: Ipv6Addr, is_answer: bool) -> heapless::Vec<u8, 88> {
    let (kind, destination, target, flags) = match is_answer {
        false => (SOLICITATION, solicited_node(other), other, 0),
        true => {
            (ADVERTISEMENT, other, own, if other.is_multicast() { OVERRIDE } else { SOLICITED | OVERRIDE })
        }
    };
    let option = [1 + kind - SOLICITATION, (link.len() / 8 + 1) as u8];
    let mut start = Start {
        version: (6 << 28).into(),
        length: ((size_of::<Start>() + option.len() + link.len() - IPV6_HEADER) as u16).into(),
        next: ICMPV6,
        hops: 255,
        source: own.octets(),
        destination: destination.octets(),
        kind,
        code: 0,
        checksum: 0.into(),
        flags: [flags, 0, 0, 0],
        target: target.octets(),
    };
    let whole = |start: &Start| {
        start.as_bytes().iter().chain(&option).chain(link).copied().take(88).collect::<heapless::Vec<_, 88>>()
    };
    start.checksum = (!icmp_sum(&whole(&start))).into();
    whole(&start)
}

pub(crate) fn solicited_node(address: Ipv6Addr) -> Ipv6Addr {
    Ipv6Addr::from_bits(0xff02 << 112 | 0x1_ff00_0000 | address.to_bits() & 0xff_ffff)
}
