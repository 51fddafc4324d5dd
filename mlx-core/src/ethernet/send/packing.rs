//! Writing a row of frames that are alike: a request for each, or several in one, which saves bus traffic.

use mlx_regs::work_queue::InlineMode;
use mlx_regs::work_request::{SEGMENT_SIZE, SendOpcode};

use super::inline_header::SHORTEST;
use super::plan::Rules;
use super::ring::{
    CONTROL, ETHERNET, FOURTH, INLINE_START, SEGMENTS_PER_BLOCK, Segment, SendRing, THIRD, Writer, Written,
    first_words, with_offloads,
};
use super::{SendConfig, each, inline_header};
use crate::dma::{Burst, Frames, Lanes, Offloads};
use crate::ethernet::work_queue::{ADDRESS, data_segment};
use crate::{Error, Info};

/// The control and the Ethernet segment.
pub(super) const FIXED: usize = 2;
/// The frames in a request of each kind, as DPDK bounds them.
pub(super) const MOST_ENHANCED: usize = 32;
const MOST_LEGACY: usize = 6;

/// The kinds of multi-packet request. Neither has an inline header.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MultiPacket {
    /// Frames of one length.
    Legacy,
    Enhanced,
}

impl MultiPacket {
    /// The kind for a queue that has `wanted` one, or not, or has left that to the driver.
    fn choose(info: &Info, wanted: Option<bool>) -> Result<Option<Self>, Error> {
        let is_possible = info.inline_mode == InlineMode::NONE;
        let enhanced = (is_possible && info.ethernet.enhanced_multi_pkt_send_wqe()).then_some(Self::Enhanced);
        if wanted != Some(true) {
            return Ok(enhanced.filter(|_| wanted.is_none()));
        }
        Error::require(is_possible, "multi-packet send, as it needs inline headers (wqe_inline_mode)")?;
        let has_legacy = info.ethernet.multi_pkt_send_wqe() != 0 && info.is_physical();
        Error::require(enhanced.is_some() || has_legacy, "multi-packet send (multi_pkt_send_wqe)")?;
        Ok(enhanced.or(Some(Self::Legacy)))
    }
}

/// How a queue packs frames into requests.
pub(super) struct Packing {
    pub(super) multi_packet: Option<MultiPacket>,
    /// For a row of frames, and for a burst of one.
    pub(super) writer: Writer,
    pub(super) lone_writer: Writer,
    /// For frames that differ.
    pub(super) each_writer: Writer,
    /// For frames that stay in their buffers.
    pub(super) by_pointer: Writer,
    /// The most frames in a multi-packet request.
    most_packed: usize,
    pub(super) longest_inlined: usize,
}

impl Packing {
    pub(super) fn new(info: &Info, rules: &Rules, config: &SendConfig<'_>) -> Result<Self, Error> {
        let (multi_packet, longest_inlined) =
            (MultiPacket::choose(info, config.multi_packet)?, config.longest_inlined);
        let by_pointer: Writer = match (multi_packet, rules.mode) {
            (Some(MultiPacket::Enhanced), _) => write_packed::<false>,
            (Some(MultiPacket::Legacy), _) => config.legacy_packer.unwrap_or(write_none),
            (None, InlineMode::L2) => write_row::<SHORTEST>,
            (None, InlineMode::NONE) => write_row::<0>,
            (None, _) => write_none,
        };
        let most = inline_header::LONGEST.min((rules.most_segments - FIXED - 1) * SEGMENT_SIZE);
        Error::check_range("the longest frame to inline", longest_inlined, 0, most)?;
        let most_packed = if multi_packet == Some(MultiPacket::Legacy) { MOST_LEGACY } else { MOST_ENHANCED };
        let most_packed = most_packed.min(rules.most_segments - FIXED);
        let lone: Writer = match rules.mode {
            InlineMode::L2 => write_lone::<SHORTEST>,
            InlineMode::NONE => write_lone::<0>,
            _ => write_none,
        };
        let each_writer =
            if rules.most_segments < each::MOST_SEGMENTS { write_none } else { config.each_writer };
        let (writer, lone_writer) = (config.inliner.unwrap_or(by_pointer), config.inliner.unwrap_or(lone));
        Ok(Self { multi_packet, writer, lone_writer, each_writer, by_pointer, most_packed, longest_inlined })
    }
}

/// Up to `most` frames from `first` on, and what the first asks for.
#[inline(always)]
fn row(burst: &Burst, first: usize, most: usize) -> Option<(Frames<'_>, Offloads)> {
    let offloads = burst.get(first)?.offloads();
    Some((burst.frames_from(first).front(most), offloads))
}

fn write_none(_: &mut SendRing, _: &Burst, _: usize, _: usize, _: usize) -> Written {
    Written::default()
}

/// The [`Writer`] that gives each frame a block, with `INLINE` bytes of it inside.
fn write_row<const INLINE: usize>(
    ring: &mut SendRing,
    burst: &Burst,
    first: usize,
    most: usize,
    longest: usize,
) -> Written {
    write_blocks::<INLINE, false>(ring, burst, first, most, longest)
}

/// The same for a burst of one frame, which needs no loop.
fn write_lone<const INLINE: usize>(
    ring: &mut SendRing,
    burst: &Burst,
    _: usize,
    most: usize,
    longest: usize,
) -> Written {
    if most == 0 || ring.room() == 0 {
        return Written::default();
    }
    write_blocks::<INLINE, true>(ring, burst, 0, 1, longest)
}

#[inline(always)]
fn write_blocks<const INLINE: usize, const LONE: bool>(
    ring: &mut SendRing,
    burst: &Burst,
    first: usize,
    most: usize,
    longest: usize,
) -> Written {
    let blocks = if LONE { core::slice::from_ref(ring.memory.slot(ring.written)) } else { ring.free_row() };
    let Some((frames, offloads)) = row(burst, first, most.min(blocks.len())) else {
        return Written::default();
    };
    let leader = ring.next_control(SendOpcode::SEND, 0, if INLINE == 0 { 3 } else { 4 });
    let one = first_words(1, 0, SendOpcode::NOP, 0, 0);
    let lanes = |words: u64| Lanes::new(zerocopy::transmute!([words, 0]));
    let (mut control, step) = (lanes(leader), lanes(one));
    let ethernet =
        Lanes::new(zerocopy::transmute!(*with_offloads(offloads).set_inline_hdr_sz(INLINE as u16)));
    // As a vector, the key leaves the loop one more register.
    let (key, after_header) = (Lanes::new(data_segment(0, 0, ring.key)), ring.pool + INLINE as u64);
    let (frames, bytes) = frames.pair_alike(
        blocks,
        offloads,
        0..=longest as u16,
        #[inline(always)]
        |frame, block| {
            if INLINE != 0 && inline_header::may_have_two_tags(frame.start) {
                return false;
            }
            block.write_lanes::<CONTROL>(control);
            block.write_lanes::<ETHERNET>(ethernet);
            let (address, length) = (after_header + u64::from(frame.offset), frame.length - INLINE);
            if INLINE == 0 {
                block.write_lanes::<THIRD>(key);
                block.write_bytes::<THIRD, 4>((length as u32).to_be_bytes());
                block.write_bytes::<{ THIRD + ADDRESS }, 8>(address.to_be_bytes());
            } else {
                let [a, b, header @ ..] = frame.start;
                block.write_bytes::<INLINE_START, 2>([*a, *b]);
                block.write_lanes::<THIRD>(Lanes::load(header));
                block.write_lanes::<FOURTH>(key);
                block.write_bytes::<FOURTH, 4>((length as u32).to_be_bytes());
                block.write_bytes::<{ FOURTH + ADDRESS }, 8>(address.to_be_bytes());
            }
            // Were the step known, the unrolled loop would keep a vector for each multiple of it.
            control = control.add(if LONE { step } else { step.reread() });
            true
        },
    );
    if let Some(after_leader) = frames.checked_sub(1) {
        (ring.written, ring.last_control) =
            (ring.written.wrapping_add(frames as u32), leader + after_leader as u64 * one);
    }
    Written { frames, bytes }
}

/// The [`Writer`] of one multi-packet request.
pub(super) fn write_packed<const LEGACY: bool>(
    ring: &mut SendRing,
    burst: &Burst,
    first: usize,
    most: usize,
    longest: usize,
) -> Written {
    // A request ends with the ring, so that its segments are in a row.
    let (segments, room) =
        (ring.memory.run::<Segment>(ring.segment_index(0)), ring.room() * SEGMENTS_PER_BLOCK);
    let Some(([_, ethernet], slots)) = segments.split_at(segments.len().min(room)).0.split_first_chunk()
    else {
        return Written::default();
    };
    let Some((frames, offloads)) = row(burst, first, most.min(ring.packing.most_packed)) else {
        return Written::default();
    };
    let common_length = burst.get(first).filter(|_| LEGACY).map(|leader| leader.head().len() as u16);
    let (mut segment, pointer_to) = (with_offloads(offloads), ring.pointer_to());
    let (frames, bytes) = frames.pair_alike(
        slots,
        offloads,
        common_length.map_or(0..=longest as u16, |length| length..=length.min(longest as u16)),
        #[inline(always)]
        |frame, slot| {
            slot.write(pointer_to(frame.offset, frame.length));
            true
        },
    );
    let (opcode, modifier) = match (frames, common_length) {
        (0, _) => return Written::default(),
        (1, _) => (SendOpcode::SEND, 0),
        (_, Some(length)) => {
            segment.set_mss(length);
            (SendOpcode::LSO, SendOpcode::LEGACY_MULTI_PACKET)
        }
        (_, None) => (SendOpcode::ENHANCED_MPSW, 0),
    };
    ethernet.write(zerocopy::transmute!(segment));
    ring.finish_request(opcode, modifier, FIXED + frames);
    Written { frames, bytes }
}
