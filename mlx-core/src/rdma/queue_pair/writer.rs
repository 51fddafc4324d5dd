//! Writing the segments of one WQE into a send ring.

use mlx_regs::transport::{InlineSegment, RemoteSegment};
use mlx_regs::work_request::{BLOCK_SIZE, ControlSegment, SEGMENT_SIZE};
use zerocopy::IntoBytes;

use crate::dma::{Ring, Slot};
use crate::rdma::{RemoteRegion, Span};

type Segment = [u8; SEGMENT_SIZE];
pub(crate) type Block = [u8; BLOCK_SIZE];

pub(super) const BLOCK_SEGMENTS: usize = BLOCK_SIZE / SEGMENT_SIZE;
/// The inline bytes that share a segment with their header.
pub(super) const FIRST_INLINE: usize = SEGMENT_SIZE - InlineSegment::SIZE;

pub(super) struct Writer<'a> {
    ring: &'a Ring,
    first: &'a Slot<Block>,
    position: u32,
    /// With the control segment, which is written last.
    segments: u32,
}

impl<'a> Writer<'a> {
    #[inline(always)]
    pub(super) fn new(ring: &'a Ring, position: u32) -> Self {
        Self { ring, first: ring.slot(position), position, segments: 1 }
    }

    /// Of the next segment in the ring, before it wraps.
    #[inline(always)]
    fn index(&self) -> u32 {
        self.position.wrapping_mul(BLOCK_SEGMENTS as u32).wrapping_add(self.segments)
    }

    #[inline(always)]
    fn segment(&mut self, segment: Segment) {
        match self.segments {
            1 => self.first.write_bytes::<16, SEGMENT_SIZE>(segment),
            2 => self.first.write_bytes::<32, SEGMENT_SIZE>(segment),
            3 => self.first.write_bytes::<48, SEGMENT_SIZE>(segment),
            _ => self.ring.slot(self.index()).write(segment),
        }
        self.segments += 1;
    }

    /// They are whole segments.
    #[inline(always)]
    pub(super) fn bytes(&mut self, bytes: &[u8]) {
        bytes.as_chunks().0.iter().for_each(|&segment| self.segment(segment));
    }

    #[inline(always)]
    pub(super) fn remote(&mut self, place: RemoteRegion) {
        self.segment(zerocopy::transmute!(
            *{ RemoteSegment::ZERO }.set_raddr(place.address).set_rkey(place.key)
        ));
    }

    #[inline(always)]
    pub(super) fn span(&mut self, span: Span) {
        if let Some(segment) = span.segment() {
            self.segment(zerocopy::transmute!(segment));
        }
    }

    #[inline(always)]
    pub(super) fn inline(&mut self, bytes: &[u8]) {
        #[derive(IntoBytes)]
        #[repr(C)]
        struct Start(InlineSegment, [u8; FIRST_INLINE]);

        if bytes.is_empty() {
            return;
        }
        let header = *{ InlineSegment::ZERO }.set_inline(true).set_length(bytes.len() as u16);
        match bytes.split_first_chunk() {
            None => self.segment(zerocopy::transmute!(Start(header, padded(bytes)))),
            Some((&start, rest)) => {
                self.segment(zerocopy::transmute!(Start(header, start)));
                self.ring.write_round((self.index() as usize).wrapping_mul(SEGMENT_SIZE), rest);
                self.segments += rest.len().div_ceil(SEGMENT_SIZE) as u32;
            }
        }
    }

    #[inline(always)]
    pub(super) fn finish(self, control: &mut ControlSegment) {
        control.set_index(self.position as u16).set_segments(self.segments as u8);
        self.first.write_bytes::<0, SEGMENT_SIZE>(zerocopy::transmute!(*control));
    }
}

/// Fewer than 12 bytes, and zeros. Two loads that overlap cost less than a call of `memcpy`.
#[inline(always)]
fn padded(bytes: &[u8]) -> [u8; FIRST_INLINE] {
    let word = |bytes: &[u8; 4]| u64::from(u32::from_le_bytes(*bytes));
    let (low, high) = match (bytes.first_chunk(), bytes.first_chunk(), bytes.last_chunk()) {
        (Some(&low), _, Some(last)) => (u64::from_le_bytes(low), word(last) >> (8 * (12 - bytes.len()))),
        (_, Some(first), Some(last)) => (word(first) | word(last) << (8 * (bytes.len() - 4)), 0),
        _ => (bytes.iter().rfold(0, |later, &byte| later << 8 | u64::from(byte)), 0),
    };
    zerocopy::transmute!([low as u32, (low >> 32) as u32, high as u32].map(u32::to_le_bytes))
}
