//! Cutting an IP packet that is too long for a datagram into fragments (RFC 791 and RFC 8200).
//!
//! Linux tells its stack the neighbour's MTU instead. A small stack has only the interface's.

use core::net::IpAddr;

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::wire::HEADER;
use crate::ethernet::checksum::{fold, sum};

const DONT_FRAGMENT: u16 = 1 << 14;
const MORE_FRAGMENTS: u16 = 1 << 13;
const OFFSET: u16 = MORE_FRAGMENTS - 1;
const FRAGMENT_HEADER: u8 = 44;
/// The extension headers that each fragment may have to repeat, and that of a packet which is cut already.
const UNCUTTABLE: [u8; 4] = [0, 43, 60, FRAGMENT_HEADER];

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Ipv4 {
    link: [u8; HEADER],
    version_and_words: u8,
    class: u8,
    length: U16,
    identification: U16,
    /// The flags, and the offset in units of eight bytes.
    place: U16,
    hops_and_protocol: U16,
    checksum: U16,
    source: [u8; 4],
    destination: [u8; 4],
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Ipv6 {
    link: [u8; HEADER],
    version: [u8; 4],
    length: U16,
    next: u8,
    hops: u8,
    source: [u8; 16],
    destination: [u8; 16],
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Ipv6Fragment {
    start: Ipv6,
    next: [u8; 2],
    /// The offset in bytes, and in the lowest bit whether more follow.
    place: U16,
    identification: U32,
}

/// How far a packet has been cut. Here packets and fragments have IPoIB's header.
#[derive(Clone, Copy)]
pub(super) struct Cutting {
    identification: u32,
    /// The bytes of its payload that fragments have had.
    done: usize,
}

impl Cutting {
    /// `None` if the packet has options, a wrong length, or is another host's and forbids it.
    pub(super) fn start(packet: &[u8], identification: u32, is_own: impl Fn(IpAddr) -> bool) -> Option<Self> {
        let (may, identification) = match packet.get(HEADER)? >> 4 {
            4 => {
                let (header, payload) = Ipv4::read_from_prefix(packet).ok()?;
                let (place, length) = (header.place.get(), usize::from(header.length.get()));
                let is_plain = header.version_and_words == 0x45
                    && length == packet.len() - HEADER
                    && usize::from(place & OFFSET) * 8 + payload.len() <= u16::MAX.into();
                match place & DONT_FRAGMENT {
                    0 => (is_plain, header.identification.get().into()),
                    // Such a packet's own identification may be anything (RFC 6864).
                    _ => (is_plain && place == DONT_FRAGMENT && is_own(header.source.into()), identification),
                }
            }
            _ => {
                let (header, payload) = Ipv6::read_from_prefix(packet).ok()?;
                let is_plain = usize::from(header.length.get()) == payload.len();
                (
                    is_plain && !UNCUTTABLE.contains(&header.next) && is_own(header.source.into()),
                    identification,
                )
            }
        };
        may.then_some(Self { identification, done: 0 })
    }

    /// Writes the next fragment, as long as fits, and returns its length and whether more follow.
    pub(super) fn next(&mut self, packet: &[u8], fragment: &mut [u8]) -> Option<(usize, bool)> {
        let offset = self.done as u16;
        if packet.get(HEADER)? >> 4 == 4 {
            let (mut header, payload) = Ipv4::read_from_prefix(packet).ok()?;
            let (length, more) = self.copy(payload, fragment.get_mut(size_of::<Ipv4>()..)?)?;
            let place = (header.place.get() & (MORE_FRAGMENTS | OFFSET)) + offset / 8;
            header.place = (place | if more { MORE_FRAGMENTS } else { 0 }).into();
            header.length = ((size_of::<Ipv4>() - HEADER + length) as u16).into();
            (header.identification, header.checksum) = ((self.identification as u16).into(), 0.into());
            header.checksum = (!fold(sum(header.as_bytes().get(HEADER..)?))).into();
            header.write_to_prefix(fragment).ok().map(|()| (size_of::<Ipv4>() + length, more))
        } else {
            let (start, payload) = Ipv6::read_from_prefix(packet).ok()?;
            let (length, more) = self.copy(payload, fragment.get_mut(size_of::<Ipv6Fragment>()..)?)?;
            let added = size_of::<Ipv6Fragment>() - size_of::<Ipv6>();
            let header = Ipv6Fragment {
                start: Ipv6 { length: ((added + length) as u16).into(), next: FRAGMENT_HEADER, ..start },
                next: [start.next, 0],
                place: (offset | u16::from(more)).into(),
                identification: self.identification.into(),
            };
            header.write_to_prefix(fragment).ok().map(|()| (size_of::<Ipv6Fragment>() + length, more))
        }
    }

    fn copy(&mut self, payload: &[u8], room: &mut [u8]) -> Option<(usize, bool)> {
        let rest = payload.get(self.done..)?;
        let more = rest.len() > room.len();
        let part = rest.get(..if more { room.len() & !7 } else { rest.len() })?;
        room.get_mut(..part.len())?.copy_from_slice(part);
        self.done += part.len();
        (!part.is_empty()).then_some((part.len(), more))
    }
}
