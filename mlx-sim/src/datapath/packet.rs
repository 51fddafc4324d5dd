//! Finds the headers in a frame, as far as they are there.

use std::ops::Range;

pub(crate) const ADDRESS_BYTES: usize = 12;
pub(crate) const ETHERNET_BYTES: usize = 14;
pub(crate) const TAG_BYTES: usize = 4;
/// The frame check sequence, which limits and counters include, though the model's frames do not.
pub(crate) const CHECKSUM_BYTES: usize = 4;
pub(crate) const CUSTOMER_TAG: u16 = 0x8100;
pub(crate) const SERVICE_TAG: u16 = 0x88a8;
pub(crate) const TCP: u8 = 6;
pub(crate) const UDP: u8 = 17;

const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const DESTINATION_OPTIONS: u8 = 60;

/// Whom a frame is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cast {
    Unicast,
    Multicast,
    Broadcast,
}

impl Cast {
    pub(crate) fn of(frame: &[u8]) -> Self {
        match destination(frame) {
            [0xff, 0xff, 0xff, 0xff, 0xff, 0xff] => Self::Broadcast,
            [first, ..] if first & 1 != 0 => Self::Multicast,
            _ => Self::Unicast,
        }
    }
}

pub(crate) fn destination(frame: &[u8]) -> [u8; 6] {
    frame.first_chunk().copied().unwrap_or_default()
}

/// The big-endian 16 bits at `offset`, or zero past the end.
pub(crate) fn half_word(frame: &[u8], offset: usize) -> u16 {
    frame.get(offset..).and_then(<[u8]>::first_chunk).map_or(0, |&bytes| u16::from_be_bytes(bytes))
}

/// Offsets count from the start of the frame.
pub(crate) struct Headers {
    /// The kind and the control information of the first VLAN tag.
    pub(crate) tag: Option<(u16, u16)>,
    pub(crate) ethertype: u16,
    /// Where the Ethernet header and its tags end.
    pub(crate) network: usize,
    pub(crate) ip: Option<Ip>,
    /// Absent in a fragment.
    pub(crate) transport: Option<Transport>,
}

pub(crate) struct Ip {
    pub(crate) version: u8,
    /// The end of the header, with IPv4's options but without IPv6's extensions.
    pub(crate) header_end: usize,
    pub(crate) payload: usize,
    /// The end of the packet, before any padding.
    pub(crate) end: usize,
    /// Whether the frame holds as much as the header says.
    pub(crate) complete: bool,
    pub(crate) protocol: u8,
    pub(crate) fragment: bool,
    pub(crate) source: Range<usize>,
    pub(crate) destination: Range<usize>,
}

/// A TCP or UDP header.
#[derive(Clone, Copy)]
pub(crate) struct Transport {
    pub(crate) protocol: u8,
    pub(crate) start: usize,
    pub(crate) header_end: usize,
}

impl Headers {
    /// With `trust_length`, the IP header's length ends the packet. Otherwise the frame's does.
    pub(crate) fn parse(frame: &[u8], trust_length: bool) -> Self {
        let mut network = ETHERNET_BYTES;
        while matches!(half_word(frame, network - 2), CUSTOMER_TAG | SERVICE_TAG)
            && network < ETHERNET_BYTES + 2 * TAG_BYTES
            && network + TAG_BYTES <= frame.len()
        {
            network += TAG_BYTES;
        }
        let tag = (network > ETHERNET_BYTES)
            .then(|| (half_word(frame, ADDRESS_BYTES), half_word(frame, ETHERNET_BYTES)));
        Self { tag, ..Self::from_network(frame, half_word(frame, network - 2), network, trust_length) }
    }

    /// Like [`parse`](Self::parse), for the packet of that type which starts at `network`.
    pub(crate) fn from_network(frame: &[u8], ethertype: u16, network: usize, trust_length: bool) -> Self {
        let mut ip = match ethertype {
            IPV4 => Ip::version_4(frame, network),
            IPV6 => Ip::version_6(frame, network),
            _ => None,
        };
        if let Some(ip) = &mut ip {
            ip.complete = (ip.payload..=frame.len()).contains(&ip.end);
            if !trust_length || !ip.complete {
                ip.end = frame.len();
            }
        }
        let transport = ip.as_ref().and_then(|ip| ip.transport(frame));
        Self { tag: None, ethertype, network, ip, transport }
    }
}

impl Ip {
    fn version_4(frame: &[u8], start: usize) -> Option<Self> {
        let header = frame.get(start..start + 20)?;
        let header_end = start + usize::from(header[0] & 0xf) * 4;
        (header[0] >> 4 == 4 && (start + 20..=frame.len()).contains(&header_end)).then(|| Self {
            version: 4,
            header_end,
            payload: header_end,
            end: start + usize::from(half_word(header, 2)),
            complete: false,
            protocol: header[9],
            fragment: half_word(header, 6) & 0x3fff != 0,
            source: start + 12..start + 16,
            destination: start + 16..start + 20,
        })
    }

    fn version_6(frame: &[u8], start: usize) -> Option<Self> {
        let header_end = start + 40;
        let header = frame.get(start..header_end).filter(|header| header[0] >> 4 == 6)?;
        let (mut protocol, mut payload, mut fragment) = (header[6], header_end, false);
        while !fragment && matches!(protocol, HOP_BY_HOP | ROUTING | FRAGMENT | DESTINATION_OPTIONS) {
            let Some(&[next, length, ..]) = frame.get(payload..payload + 8) else { break };
            fragment = protocol == FRAGMENT;
            payload += if fragment { 8 } else { 8 + usize::from(length) * 8 };
            protocol = next;
        }
        Some(Self {
            version: 6,
            header_end,
            payload,
            end: header_end + usize::from(half_word(header, 4)),
            complete: false,
            protocol,
            fragment,
            source: start + 8..start + 24,
            destination: start + 24..header_end,
        })
    }

    fn transport(&self, frame: &[u8]) -> Option<Transport> {
        let length = match self.protocol {
            _ if self.fragment => return None,
            UDP => 8,
            TCP => {
                Some(usize::from(frame.get(self.payload + 12)? >> 4) * 4).filter(|&length| length >= 20)?
            }
            _ => return None,
        };
        let header_end = self.payload + length;
        (header_end <= self.end).then_some(Transport {
            protocol: self.protocol,
            start: self.payload,
            header_end,
        })
    }
}

impl Transport {
    /// TCP's nine flag bits.
    pub(crate) fn flags(&self, frame: &[u8]) -> u16 {
        if self.protocol == TCP { half_word(frame, self.start + 12) & 0x1ff } else { 0 }
    }
}
