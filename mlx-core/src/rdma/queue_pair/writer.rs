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

    /// What has been written so far fills whole blocks.
    #[inline(always)]
    pub(super) fn block(&mut self, block: Block) {
        self.ring.slot(self.position.wrapping_add(self.segments / BLOCK_SEGMENTS as u32)).write(block);
        self.segments += BLOCK_SEGMENTS as u32;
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
    fn inline_header(&self, bytes: &[u8]) {
        let header = *{ InlineSegment::ZERO }.set_inline(true).set_length(bytes.len() as u16);
        match self.segments as usize * SEGMENT_SIZE {
            offset @ ..BLOCK_SIZE => self.first.write_few(offset, header.as_bytes()),
            _ => self.ring.slot(self.index().wrapping_mul(4)).write(header),
        }
    }

    #[inline(always)]
    pub(super) fn inline(&mut self, bytes: &[u8]) {
        self.inline_header(bytes);
        self.ring.write_few((self.index() as usize).wrapping_mul(SEGMENT_SIZE) | InlineSegment::SIZE, bytes);
        self.segments += inline_segments(bytes) as u32;
    }

    /// The same for up to `FIRST_INLINE` bytes, which cannot wrap.
    #[inline(always)]
    pub(super) fn inline_short(&mut self, bytes: &[u8]) {
        let offset = self.segments as usize * SEGMENT_SIZE;
        if offset >= BLOCK_SIZE {
            return self.inline(bytes);
        }
        self.inline_header(bytes);
        self.first.write_few(offset + InlineSegment::SIZE, bytes);
        self.segments += 1;
    }

    /// Writes the control segment: `control`, with the place and size of the request, and the queue that `named` names.
    #[inline(always)]
    pub(super) fn finish(self, control: &mut ControlSegment, named: u64) -> ControlSegment {
        control.set_index(self.position as u16).set_segments(self.segments as u8);
        let [doorbell, flags]: [u64; 2] = zerocopy::transmute!(*control);
        let doorbell = doorbell | named;
        self.first.write_bytes::<0, 8>(doorbell.to_ne_bytes());
        self.first.write_bytes::<8, 8>(flags.to_ne_bytes());
        zerocopy::transmute!([doorbell, flags])
    }
}

#[inline(always)]
pub(super) const fn inline_segments(bytes: &[u8]) -> usize {
    (bytes.len() + InlineSegment::SIZE + SEGMENT_SIZE - 1) >> SEGMENT_SIZE.ilog2()
}

/// The compiler sees through this, and not through `div_ceil`, that a short request takes one.
#[inline(always)]
pub(super) const fn blocks(segments: usize) -> usize {
    (segments + BLOCK_SEGMENTS - 1) >> BLOCK_SEGMENTS.ilog2()
}
