//! Finds the headers in the start of a frame that is to be sent.

use core::ops::Range;

pub(super) const ADDRESSES: usize = 12;
pub(super) const TAG: usize = 4;
pub(crate) const CUSTOMER_TAG: u16 = 0x8100;
pub(super) const SERVICE_TAG: u16 = 0x88a8;
pub(super) const TCP: u8 = 6;
pub(super) const UDP: u8 = 17;

pub(super) const IPV4: u16 = 0x0800;
pub(crate) const IPV6: u16 = 0x86dd;
#[cfg(feature = "rdma")]
pub(crate) const ARP: u16 = 0x0806;
#[cfg(feature = "rdma")]
pub(crate) const ICMPV6: u8 = 58;
pub(super) const IPV6_HEADER: usize = 40;

pub(super) const HOP_BY_HOP: u8 = 0;
pub(super) const ROUTING: u8 = 43;
pub(super) const FRAGMENT: u8 = 44;
pub(super) const DESTINATION: u8 = 60;

/// The first bytes of a frame. Each method gives `None` if what it must read lies beyond them.
#[derive(Clone, Copy)]
pub(super) struct Headers<'a>(pub(super) &'a [u8]);

/// What follows an Ethernet or tunnel header.
#[derive(Clone, Copy)]
pub(super) struct Packet {
    ethertype: u16,
    pub(super) start: usize,
    /// The VLAN tags in front of it.
    tags: usize,
}

/// An IP header, with its options or extensions.
#[derive(Clone)]
pub(super) struct Ip {
    pub(super) start: usize,
    pub(super) addresses: Range<usize>,
    pub(super) fragment: bool,
    pub(super) protocol: u8,
    pub(super) end: usize,
    /// Where the header says that its payload ends.
    pub(super) packet_end: usize,
}

impl Packet {
    pub(super) fn new(ethertype: u16, start: usize) -> Self {
        Self { ethertype, start, tags: 0 }
    }

    /// Whether a card may not find it. Nothing says that one looks behind more than two tags.
    pub(super) fn is_buried(self) -> bool {
        self.tags > 2
    }

    pub(super) fn is_version_4(self) -> bool {
        self.ethertype == IPV4
    }

    pub(super) fn is_ip(self) -> bool {
        matches!(self.ethertype, IPV4 | IPV6)
    }
}

impl Ip {
    pub(super) fn is_version_4(&self) -> bool {
        self.addresses.len() == 8
    }

    pub(super) fn carries(&self, protocol: u8) -> bool {
        self.protocol == protocol && !self.fragment
    }
}

impl Headers<'_> {
    pub(super) fn byte(self, offset: usize) -> Option<u8> {
        self.0.get(offset).copied()
    }

    #[inline]
    pub(super) fn word(self, offset: usize) -> Option<u16> {
        Some(u16::from_be_bytes(*self.0.get(offset..)?.first_chunk()?))
    }

    /// What follows the Ethernet header at `start`, and its tags.
    pub(super) fn ethernet(self, start: usize) -> Option<Packet> {
        let mut end = start + super::HEADER;
        loop {
            match self.word(end - 2)? {
                CUSTOMER_TAG | SERVICE_TAG => end += TAG,
                ethertype => {
                    return Some(Packet { ethertype, start: end, tags: (end - start - super::HEADER) / TAG });
                }
            }
        }
    }

    /// The header of a packet that [is IP](Packet::is_ip).
    pub(super) fn ip(self, Packet { ethertype, start, .. }: Packet) -> Option<Ip> {
        const MORE_FRAGMENTS_AND_OFFSET: u16 = 0x3fff;
        if ethertype == IPV4 {
            return Some(Ip {
                start,
                addresses: start + 12..start + 20,
                fragment: self.word(start + 6)? & MORE_FRAGMENTS_AND_OFFSET != 0,
                protocol: self.byte(start + 9)?,
                end: start + usize::from(self.byte(start)? & 0xf).max(5) * 4,
                packet_end: start + usize::from(self.word(start + 2)?),
            });
        }
        let (mut protocol, mut end, mut fragment) = (self.byte(start + 6)?, start + IPV6_HEADER, false);
        while !fragment && matches!(protocol, HOP_BY_HOP | ROUTING | FRAGMENT | DESTINATION) {
            let [next, length] = self.word(end)?.to_be_bytes();
            fragment = protocol == FRAGMENT;
            end += if fragment { 8 } else { 8 + usize::from(length) * 8 };
            protocol = next;
        }
        let packet_end = start + IPV6_HEADER + usize::from(self.word(start + 4)?);
        Some(Ip { start, addresses: start + 8..start + IPV6_HEADER, fragment, protocol, end, packet_end })
    }

    /// The end of the TCP or UDP header that follows, or else of the IP header.
    pub(super) fn transport_end(self, ip: &Ip) -> Option<usize> {
        Some(match ip.protocol {
            _ if ip.fragment => ip.end,
            TCP => ip.end + usize::from(self.byte(ip.end + 12)? >> 4).max(5) * 4,
            UDP => ip.end + 8,
            _ => ip.end,
        })
    }

    /// Whether the version and length of a packet's header are possible. A card takes no other for IP.
    pub(super) fn is_sound_ip(self, packet: Packet) -> bool {
        matches!(
            (packet.ethertype, self.byte(packet.start)),
            (IPV4, Some(0x45..=0x4f)) | (IPV6, Some(0x60..=0x6f))
        )
    }

    /// Whether `ip` carries TCP whose header is not impossibly short.
    pub(super) fn is_sound_tcp(self, ip: &Ip) -> bool {
        ip.carries(TCP) && self.byte(ip.end + 12).is_none_or(|byte| byte >> 4 >= 5)
    }
}

/// The first bytes of a frame: enough for two tags and a look at the IP header, and all that a request's first
/// block can hold.
#[derive(Clone, Copy)]
pub(super) struct Start<'a>(pub(super) &'a [u8; 34]);

impl<'a> Start<'a> {
    /// That of a frame whose first buffer has more than it.
    #[inline(always)]
    pub(super) fn of(head: &'a [u8]) -> Option<Self> {
        match head.split_first_chunk()? {
            (start, [_, ..]) => Some(Self(start)),
            _ => None,
        }
    }

    /// How many tags the frame has, unless that is more than two.
    #[inline(always)]
    pub(super) fn tags(self) -> Option<usize> {
        if !self.has_tag(0) {
            Some(0)
        } else if !self.has_tag(1) {
            Some(1)
        } else {
            (!self.has_tag(2)).then_some(2)
        }
    }

    /// The type that follows that many tags, as it is in memory.
    #[inline(always)]
    fn type_after(self, tags: usize) -> u16 {
        self.0
            .get(ADDRESSES + tags * TAG..)
            .and_then(<[u8]>::first_chunk)
            .map_or(0, |&pair| u16::from_ne_bytes(pair))
    }

    #[inline(always)]
    fn has_tag(self, index: usize) -> bool {
        let found = self.type_after(index);
        found == CUSTOMER_TAG.to_be() || found == SERVICE_TAG.to_be()
    }

    /// Whether a card surely computes the right checksums: the frame has at most `most_tags`, and no IP options or
    /// extension headers.
    #[inline(always)]
    pub(super) fn is_ordinary(self, most_tags: usize) -> bool {
        let is_ordinary_after = |tags: usize| {
            let (found, ip) = (self.type_after(tags), ADDRESSES + tags * TAG + 2);
            if found == IPV4.to_be() {
                self.0.get(ip) == Some(&0x45)
            } else {
                found != IPV6.to_be()
                    || !matches!(self.0.get(ip + 6), Some(&(HOP_BY_HOP | ROUTING | DESTINATION)))
            }
        };
        match self.tags() {
            Some(0) => is_ordinary_after(0),
            Some(tags) => tags <= most_tags && is_ordinary_after(tags),
            None => false,
        }
    }
}
