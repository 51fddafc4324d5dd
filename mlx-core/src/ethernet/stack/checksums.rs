//! How the adapters share checksums between the card and a network stack.
//!
//! | checksum | on sending | on receiving |
//! |---|---|---|
//! | IPv4 | the stack, which quotes such headers in ICMP errors | the card |
//! | TCP | the card | the stack too |
//! | UDP | the stack | the stack too |
//!
//! A card sums only whole packets. The stack alone sees a datagram before it is fragmented, or after it is reassembled.

use crate::dma::{Checksums, Frame, Offloads};
use crate::ethernet::checksum::sum;
use crate::ethernet::headers::{ADDRESSES, Headers, Ip, TCP, UDP};

/// What a frame from the stack asks of a card that computes checksums.
#[inline]
pub(super) fn offloads(frame: &[u8]) -> Offloads {
    let is_whole_tcp = match frame.get(ADDRESSES..) {
        // Untagged IPv4: its fragment flag and offset, and its protocol.
        Some(&[0x08, 0x00, _, _, _, _, _, _, high, low, _, protocol, ..]) => {
            protocol == TCP && (high & 0x3f | low) == 0
        }
        _ => carries_tcp(Headers(frame)),
    };
    if is_whole_tcp { Offloads::new().checksums(Checksums::All) } else { Offloads::new() }
}

fn carries_tcp(headers: Headers<'_>) -> bool {
    let ip = headers.ethernet(0).filter(|packet| packet.is_ip()).and_then(|packet| headers.ip(packet));
    ip.is_some_and(|ip| ip.carries(TCP))
}

/// Whether a stack that leaves the IPv4 checksum to the card may have a received frame.
#[inline]
pub(super) fn is_vouched_for(frame: Frame<'_>) -> bool {
    let info = frame.info();
    info.l3_ok() == Some(true) && info.l4_ok() == Some(true) || needs_no_more(frame)
}

#[inline(never)]
fn needs_no_more(frame: Frame<'_>) -> bool {
    let (headers, l3_ok, l4_ok) =
        (Headers(frame.head()), frame.info().l3_ok() == Some(true), frame.info().l4_ok());
    let Some(packet) = headers.ethernet(0).filter(|packet| packet.is_ip()) else { return true };
    // In a tunnel the card's verdicts are on the inner packet, which need not be IP.
    let sums_to_zero = |header| sum(header).is_multiple_of(0xffff);
    let is_sound = |ip: &Ip| {
        l3_ok || !packet.is_version_4() || headers.0.get(packet.start..ip.end).is_some_and(sums_to_zero)
    };
    match headers.ip(packet).filter(is_sound) {
        // A datagram may come without a checksum, and what a card says of that is not known.
        Some(ip) if ip.carries(UDP) => l4_ok.is_none() || headers.word(ip.end + 6) == Some(0),
        Some(ip) => !ip.carries(TCP) || l4_ok.is_none(),
        None => false,
    }
}
