//! RDS's header, and the private data of its connections.

use core::net::IpAddr;

use zerocopy::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::Error;

/// A message goes in fragments of this size, each behind the whole header.
pub(crate) const FRAGMENT: usize = 4096;
pub(crate) const PACKET: usize = size_of::<Header>() + FRAGMENT;
/// A congestion map has a bit for each port.
pub(crate) const MAP_BYTES: usize = 8192;

pub(crate) const CONGESTION_MAP: u8 = 1;
pub(crate) const ACK_REQUIRED: u8 = 2;
pub(crate) const RETRANSMITTED: u8 = 4;

/// Linux's private data for any refusal. It tries again only after this, or after 0.
pub(crate) const REFUSAL: [u8; 4] = 1u32.to_le_bytes();
/// What Linux proposes. Versions 4.0 and 4.1 differ only in having a type of service.
pub(crate) const VERSION: [u8; 2] = [3, 1];
const MINOR_VERSIONS: u16 = 0b11;

pub(crate) fn port_for(ip: IpAddr) -> u16 {
    if ip.is_ipv4() { 18_634 } else { 16_385 }
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Header {
    pub(crate) sequence: U64,
    pub(crate) ack: U64,
    /// Of the whole message.
    pub(crate) length: U32,
    pub(crate) from_port: U16,
    pub(crate) to_port: U16,
    pub(crate) flags: u8,
    _credits_and_padding: [u8; 5],
    checksum: U16,
    /// They tell of RDMA on memory that a socket has offered, and we offer none.
    _extensions: [u8; 16],
}

impl Header {
    pub(crate) fn new(sequence: u64, (from, to): (u16, u16), length: usize, flags: u8) -> Self {
        let (sequence, length) = (sequence.into(), (length as u32).into());
        Self { sequence, length, from_port: from.into(), to_port: to.into(), flags, ..Self::default() }
    }

    pub(crate) fn parse(packet: &[u8]) -> Result<(Self, &[u8]), Error> {
        let (header, data) =
            Self::read_from_prefix(packet).or(Err(Error::Protocol("an RDS packet has no header")))?;
        // A checksum of 0 stands for none.
        if header.checksum != 0 && header.sum() != u16::MAX {
            return Err(Error::Protocol("an RDS header has a wrong checksum"));
        }
        Ok((header, data))
    }

    pub(crate) fn sealed(mut self, ack: u64) -> Self {
        (self.ack, self.checksum) = (ack.into(), U16::ZERO);
        self.checksum = (!self.sum()).into();
        self
    }

    /// The Internet checksum's sum.
    fn sum(&self) -> u16 {
        self.as_bytes().as_chunks().0.iter().fold(0, |sum: u16, &word| {
            let (sum, carry) = sum.overflowing_add(u16::from_be_bytes(word));
            sum + u16::from(carry)
        })
    }
}

/// What follows the two addresses in the private data.
#[derive(Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Terms {
    version: [u8; 2],
    minor_versions: U16,
    service: u8,
    _reserved: [u8; 3],
    /// Linux forgets its acknowledgements with each connection, and so do we. One that outlived the sender's restart
    /// would be for messages that never came.
    _ack: U64,
    /// With none, the peer leaves flow control to RNR NAKs, as Linux does by default.
    _credits: U32,
}

/// The private data of a request or of its answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Greeting {
    pub(crate) from: IpAddr,
    pub(crate) to: IpAddr,
    pub(crate) version: [u8; 2],
    /// The type of service. Each has a connection of its own.
    pub(crate) service: u8,
}

impl Greeting {
    pub(crate) fn encode(&self) -> heapless::Vec<u8, 52> {
        let (mut data, Self { version, service, .. }) = (heapless::Vec::new(), *self);
        // It all fits.
        for ip in [self.from, self.to] {
            let _ = match ip {
                IpAddr::V4(ip) => data.extend_from_slice(&ip.octets()),
                IpAddr::V6(ip) => data.extend_from_slice(&ip.octets()),
            };
        }
        let terms = Terms { version, service, minor_versions: MINOR_VERSIONS.into(), ..Terms::default() };
        let _ = data.extend_from_slice(terms.as_bytes());
        data
    }

    /// Its version is the one that both sides have. `None` if they have none, or it is not from `from` to `to`.
    pub(crate) fn parse(data: &[u8], from: IpAddr, to: IpAddr) -> Option<Self> {
        let expected = Self { from, to, version: VERSION, service: 0 }.encode();
        let addresses = expected.get(..expected.len().checked_sub(size_of::<Terms>())?)?;
        let (terms, _) = Terms::read_from_prefix(data.strip_prefix(addresses)?).ok()?;
        let version = match terms.version {
            VERSION => VERSION,
            [4, _] => [4, (terms.minor_versions.get() & MINOR_VERSIONS).checked_ilog2()? as u8],
            _ => return None,
        };
        Some(Self { from, to, version, service: terms.service })
    }
}
