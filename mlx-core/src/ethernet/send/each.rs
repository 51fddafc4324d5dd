//! Writing a request for each of any mix of frames, straight from their buffers.

use mlx_regs::work_queue::InlineMode;
use mlx_regs::work_request::{EthernetSegment, SEGMENT_SIZE, SendOpcode};

use super::inline_header::SHORTEST;
use super::ring::{
    Block, CONTROL, CONTROL_FLAGS, ETHERNET, FOURTH, INLINE_START, INSERT_TAG, SEGMENTS_PER_BLOCK, SendRing,
    THIRD, Written, first_words, with_offloads,
};
use crate::dma::{Burst, Frame, Frames, Lanes, Slot};
use crate::ethernet::headers::{ADDRESSES, CUSTOMER_TAG, Start, TAG};
use crate::ethernet::work_queue::data_segment;

/// The most segments in a request that is written here.
pub(super) const MOST_SEGMENTS: usize = 5;

/// The [`Writer`](super::ring::Writer) for frames that are in one buffer, ask for no more than plain checksums and,
/// with `TAGS`, a tag, and go out with two tags at most. It stops before two that could share a request.
pub(super) fn write<const TAGS: bool>(
    ring: &mut SendRing,
    burst: &Burst,
    first: usize,
    most: usize,
    longest: usize,
) -> Written {
    let (all, control) = (ring.free_row(), ring.next_control(SendOpcode::SEND, 0, 0));
    let frames = burst.frames_from(first).front(most);
    let (mut cursor, mut written) =
        (Cursor { ring, blocks: all, control, last_control: 0 }, Written::default());
    match ring.rules.mode {
        InlineMode::L2 => cursor.write_all::<true, TAGS>(frames, longest, &mut written),
        InlineMode::NONE => cursor.write_all::<false, TAGS>(frames, longest, &mut written),
        _ => None,
    };
    if written.frames != 0 {
        let used = all.len() - cursor.blocks.len();
        (ring.written, ring.last_control) = (ring.written.wrapping_add(used as u32), cursor.last_control);
    }
    written
}

/// Where the next request goes.
struct Cursor<'a> {
    ring: &'a SendRing,
    blocks: &'a [Slot<Block>],
    /// How it starts, but for its size.
    control: u64,
    last_control: u64,
}

impl Cursor<'_> {
    /// `L2` says whether the card needs each Ethernet header inline.
    #[inline(always)]
    fn write_all<const L2: bool, const TAGS: bool>(
        &mut self,
        mut frames: Frames<'_>,
        longest: usize,
        written: &mut Written,
    ) -> Option<()> {
        let rules = &self.ring.rules;
        while let Some(frame) = frames.next() {
            let (offloads, head) = (frame.offloads(), frame.head());
            if !frame.is_within(rules.direct) || head.len() > longest {
                break;
            }
            let (start, mut ethernet) = (Start::of(head)?, with_offloads(offloads));
            match if TAGS { offloads.tag() } else { None } {
                None if offloads.asks_for_checksums() && !start.is_ordinary(2) => break,
                None if L2 => self.write_with_tags(frame, ethernet, start, start.tags()?, None),
                None if written.frames != 0
                    && frames.clone().next().is_some_and(|next| next.is_like(frame)) =>
                {
                    break;
                }
                None => self.write_request::<0>(frame, ethernet, start, None),
                Some(_) if offloads.asks_for_checksums() && !start.is_ordinary(1) => break,
                Some(_) if head.len() + TAG > longest => break,
                Some(tag) if !L2 && rules.inserts_tags => {
                    ethernet.set_insert_type(INSERT_TAG).set_insert_vlan_tci(tag);
                    self.write_request::<0>(frame, ethernet, start, None)
                }
                tag => self.write_with_tags(frame, ethernet, start, start.tags()? + 1, tag),
            }?;
            *written = Written { frames: written.frames + 1, bytes: written.bytes + head.len() };
        }
        Some(())
    }

    /// Writes a request whose inline header is the Ethernet header with its `tags`, of which one may be `inserted`.
    #[inline(always)]
    fn write_with_tags(
        &mut self,
        frame: Frame<'_>,
        ethernet: EthernetSegment,
        start: Start<'_>,
        tags: usize,
        inserted: Option<u16>,
    ) -> Option<()> {
        match tags {
            0 | 1 => self.write_request::<SHORTEST>(frame, ethernet, start, inserted),
            2 => self.write_request::<{ SHORTEST + TAG }>(frame, ethernet, start, inserted),
            _ => None,
        }
    }

    /// Writes a request with an inline header of `INLINE` bytes, if it has room.
    #[inline(always)]
    fn write_request<const INLINE: usize>(
        &mut self,
        frame: Frame<'_>,
        mut ethernet: EthernetSegment,
        Start(start): Start<'_>,
        inserted: Option<u16>,
    ) -> Option<()> {
        let segments = (INLINE_START + INLINE).div_ceil(SEGMENT_SIZE) + 1;
        let (blocks, later) = self.blocks.split_at_checked(segments.div_ceil(SEGMENTS_PER_BLOCK))?;
        let (block, head) = (blocks.first()?, frame.first_piece());
        let inlined = if inserted.is_some() { INLINE - TAG } else { INLINE };
        let address = self.ring.pool + u64::from(head.offset()) + inlined as u64;
        let data = data_segment(address, head.len() - inlined, self.ring.key);
        self.last_control = self.control | first_words(0, 0, SendOpcode::NOP, 0, segments as u8);
        block.write_bytes::<CONTROL, 8>(self.last_control.to_ne_bytes());
        block.write_bytes::<CONTROL_FLAGS, 8>([0; 8]);
        if INLINE == 0 {
            block.write_bytes::<ETHERNET, SEGMENT_SIZE>(zerocopy::transmute!(ethernet));
            block.write_bytes::<THIRD, SEGMENT_SIZE>(data);
        } else {
            let (first_two, rest) = start.split_first_chunk()?;
            block.write_bytes::<ETHERNET, SEGMENT_SIZE>(zerocopy::transmute!(
                *ethernet.set_inline_hdr_sz(INLINE as u16)
            ));
            block.write_bytes::<INLINE_START, 2>(*first_two);
            block.write_lanes::<THIRD>(Lanes::load(rest.first_chunk()?));
            // Each kind of request ends in another kind of store, or the compiler would merge them all into slower code.
            if let [_, second] = blocks {
                second.write_bytes::<0, SEGMENT_SIZE>(data);
                block.write_lanes::<FOURTH>(Lanes::load(start.get(inlined - TAG..)?.first_chunk()?));
            } else {
                block.write_bytes::<FOURTH, SEGMENT_SIZE>(data);
            }
        }
        if let Some(tag) = inserted {
            const TAG_START: usize = INLINE_START + ADDRESSES;
            block.write_bytes::<TAG_START, TAG>(
                (u32::from(CUSTOMER_TAG) << 16 | u32::from(tag)).to_be_bytes(),
            );
            block.write_bytes::<{ TAG_START + TAG }, 2>(*start.get(ADDRESSES..)?.first_chunk()?);
        }
        self.control = self.control.wrapping_add(first_words(blocks.len() as u32, 0, SendOpcode::NOP, 0, 0));
        self.blocks = later;
        Some(())
    }
}
