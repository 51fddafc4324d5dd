//! How much of a frame the card needs inside the send request, to steer it before fetching the rest.

use mlx_regs::work_queue::InlineMode;

use crate::ethernet::headers::{CUSTOMER_TAG, Headers, SERVICE_TAG};

/// The Ethernet header and one tag. With less, a ConnectX-4 fails the queue.
pub(super) const SHORTEST: usize = 18;
/// Headers that run on beyond this are cut.
pub(super) const LONGEST: usize = 256;

/// False if the shortest inline header surely holds all the frame's tags.
#[inline(always)]
pub(super) fn may_have_two_tags([.., first, _, _, _, a, b]: &[u8; SHORTEST]) -> bool {
    const COMMON_BITS: u16 = (!(CUSTOMER_TAG ^ SERVICE_TAG)).to_be();
    // Both types of tag have the top bit, which IPv4 and ARP lack.
    first & 0x80 != 0 && {
        core::hint::cold_path();
        u16::from_ne_bytes([*a, *b]) & COMMON_BITS == CUSTOMER_TAG.to_be() & COMMON_BITS
    }
}

/// No less than [`length`] gives for a frame that starts with `head`, found without parsing it.
pub(super) fn most(mode: InlineMode, head: &[u8]) -> usize {
    match (mode, head.first_chunk()) {
        (InlineMode::NONE, _) => 0,
        (InlineMode::L2, Some(start)) if !may_have_two_tags(start) => SHORTEST,
        _ => LONGEST,
    }
}

/// The bytes to put inline for a frame that starts with `start`: its first [`most`] bytes, or all of
/// it. The result exceeds the frame only to reach [`SHORTEST`].
pub(super) fn length(mode: InlineMode, start: &[u8]) -> usize {
    if mode == InlineMode::NONE {
        return 0;
    }
    headers_end(mode, Headers(start)).unwrap_or(usize::MAX).min(start.len()).max(SHORTEST)
}

/// `None` if the headers run past the end of the bytes.
fn headers_end(mode: InlineMode, headers: Headers<'_>) -> Option<usize> {
    let packet = headers.ethernet(0)?;
    if mode == InlineMode::L2 || !packet.is_ip() {
        return Some(packet.start);
    }
    let ip = headers.ip(packet)?;
    if mode == InlineMode::IP { Some(ip.end) } else { headers.transport_end(&ip) }
}
