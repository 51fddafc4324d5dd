//! Copying small frames into their requests, which saves the card a read for each.

use mlx_regs::work_request::{DataSegment, SEGMENT_SIZE, SendOpcode};

use super::inline_header;
use super::packing::{FIXED, MOST_ENHANCED, MultiPacket};
use super::ring::{INLINE_START, SEGMENTS_PER_BLOCK, Segment, SendRing, Written, with_offloads};
use crate::dma::{Burst, Frame};
use crate::ethernet::HEADER;

/// The segments in a multi-packet request, as DPDK bounds them.
const MOST_SEGMENTS: usize = 60;

/// The [`Writer`](super::ring::Writer) that copies small frames into the ring.
pub(super) fn write(
    ring: &mut SendRing,
    burst: &Burst,
    first: usize,
    most: usize,
    longest: usize,
) -> Written {
    let mut written = Written::default();
    loop {
        let (next, left) = (first + written.frames, most - written.frames);
        let mut frames = burst.frames_from(next).take(left);
        let is_large = |frame: &Frame<'_>| frame.len() > ring.packing.longest_inlined;
        let run = if ring.packing.multi_packet == Some(MultiPacket::Enhanced) {
            write_mixed(ring, frames, longest)
        } else if let large @ 1.. = frames.clone().take(MOST_ENHANCED).take_while(is_large).count() {
            ring.write_row(ring.packing.by_pointer, burst, next, large, longest)
        } else {
            frames.next().and_then(|frame| write_whole(ring, frame, longest)).unwrap_or_default()
        };
        if run.frames == 0 {
            return written;
        }
        written = Written { frames: written.frames + run.frames, bytes: written.bytes + run.bytes };
    }
}

/// Writes a request whose inline header is the whole frame, which suits every inline mode.
fn write_whole(ring: &mut SendRing, frame: Frame<'_>, longest: usize) -> Option<Written> {
    let (bytes, offloads) = (frame.head(), frame.offloads());
    let segments = (INLINE_START + bytes.len()).div_ceil(SEGMENT_SIZE);
    let fits = (inline_header::SHORTEST..=longest).contains(&bytes.len())
        && segments <= ring.room() * SEGMENTS_PER_BLOCK;
    (fits && !frame.is_scattered() && ring.rules.is_plain(frame)).then(|| {
        ring.memory
            .slot(ring.segment_index(1))
            .write(*with_offloads(offloads).set_inline_hdr_sz(bytes.len() as u16));
        ring.memory.write_round(byte_offset(ring, 0) + INLINE_START, bytes);
        ring.finish_request(SendOpcode::SEND, 0, segments);
        Written { frames: 1, bytes: bytes.len() }
    })
}

/// Writes one enhanced request, that holds small frames and points to large ones.
fn write_mixed<'a>(ring: &mut SendRing, frames: impl Iterator<Item = Frame<'a>>, longest: usize) -> Written {
    let mut frames = frames.take(MOST_ENHANCED).peekable();
    let offloads =
        frames.peek().map(Frame::offloads).filter(|offloads| offloads.is_within(ring.rules.plain_offloads));
    let Some(offloads) = offloads else { return Written::default() };
    let room = (ring.room() * SEGMENTS_PER_BLOCK).min(ring.rules.most_segments).min(MOST_SEGMENTS);
    let (mut written, mut segments, pointer_to) = (Written::default(), FIXED, ring.pointer_to());
    for frame in frames {
        let (bytes, is_small) = (frame.head(), frame.len() <= ring.packing.longest_inlined);
        let count = (DataSegment::INLINE | bytes.len() as u32).to_be_bytes();
        let needed = if is_small { (count.len() + bytes.len()).div_ceil(SEGMENT_SIZE) } else { 1 };
        if segments + needed > room
            || frame.is_scattered()
            || frame.offloads() != offloads
            || !ring.rules.is_plain(frame)
            || !(HEADER..=longest).contains(&bytes.len())
        {
            break;
        }
        let slot = ring.memory.slot::<Segment>(ring.segment_index(segments));
        if is_small {
            slot.write_bytes::<0, 4>(count);
            ring.memory.write_round(byte_offset(ring, segments) + count.len(), bytes);
        } else {
            slot.write(pointer_to(frame.first_piece().offset(), bytes.len()));
        }
        segments += needed;
        written = Written { frames: written.frames + 1, bytes: written.bytes + bytes.len() };
    }
    if written.frames != 0 {
        ring.memory.slot(ring.segment_index(1)).write(with_offloads(offloads));
        ring.finish_request(SendOpcode::ENHANCED_MPSW, 0, segments);
    }
    written
}

/// Where the segment at `index` of the next request starts.
fn byte_offset(ring: &SendRing, index: usize) -> usize {
    // Rings have far fewer segments than the bits that are kept can count.
    (ring.segment_index(index) & 0xff_ffff) as usize * SEGMENT_SIZE
}
