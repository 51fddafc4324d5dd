//! Writing send requests into a ring.

use core::ops::Range;

use mlx_regs::doorbell::{offset, record};
use mlx_regs::work_request::{BLOCK_SIZE, ControlSegment, EthernetSegment, SEGMENT_SIZE, SendOpcode};

use super::SendConfig;
use super::packing::{MOST_ENHANCED, Packing};
use super::plan::{Plan, Rules};
use crate::device::Control;
use crate::dma::{Burst, Frame, Offloads, Ring, Slot};
use crate::ethernet::work_queue::data_segment;
use crate::hal::Hal;
use crate::queue::{DoorbellPage, Function};
use crate::{Error, QueueError};

pub(super) type Block = [u8; BLOCK_SIZE];
pub(super) type Segment = [u8; SEGMENT_SIZE];
pub(super) const SEGMENTS_PER_BLOCK: usize = BLOCK_SIZE / SEGMENT_SIZE;

/// Where the parts of a request start in its block.
pub(super) const CONTROL: usize = 0;
pub(super) const CONTROL_FLAGS: usize = 8;
pub(super) const ETHERNET: usize = SEGMENT_SIZE;
pub(super) const INLINE_START: usize = THIRD - 2;
pub(super) const THIRD: usize = 2 * SEGMENT_SIZE;
pub(super) const FOURTH: usize = 3 * SEGMENT_SIZE;

/// In `insert_type`. Source: Linux 6.12, `MLX5_ETH_WQE_INSERT_VLAN`.
pub(super) const INSERT_TAG: u16 = 1 << 15;

/// A request is a control segment, an Ethernet segment whose inline header runs on over as many segments
/// as it needs, and a data segment for each buffer. It takes whole blocks, and may wrap round the ring.
pub(super) struct SendRing {
    pub(super) memory: Ring,
    pub(super) blocks: u32,
    /// The queue's number, as [`first_words`] gives it.
    number: u64,
    pub(super) rules: Rules,
    pub(super) key: u32,
    pub(super) packing: Packing,
    /// Where the card finds the pool.
    pub(super) pool: u64,
    /// The blocks ever written, and those of them that the card has finished with. Both wrap.
    pub(super) written: u32,
    pub(super) finished: u32,
    /// The start of the last request written, which is also its doorbell, as [`first_words`] gives it.
    pub(super) last_control: u64,
}

/// How much of a burst has been written into the ring.
#[derive(Clone, Copy, Default)]
pub(super) struct Written {
    pub(super) frames: usize,
    pub(super) bytes: usize,
}

/// Writes requests for a row of a burst's frames, from an index on: up to a count of them, each up to a length.
/// It may stop anywhere. One that does not itself check that frames are [plain](Rules::is_plain) is called through
/// [`write_row`](SendRing::write_row), and stops where their offloads change.
pub(super) type Writer = fn(&mut SendRing, &Burst, usize, usize, usize) -> Written;

impl SendRing {
    pub(super) fn new(
        control: &Control,
        blocks: usize,
        rules: Rules,
        config: &SendConfig<'_>,
        pool: u64,
    ) -> Result<Self, Error> {
        Ok(Self {
            packing: Packing::new(&control.info, &rules, config)?,
            memory: Ring::new(&control.platform, blocks * BLOCK_SIZE)?,
            blocks: blocks as u32,
            number: 0,
            rules,
            key: control.common.memory_key,
            pool,
            written: 0,
            finished: 0,
            last_control: 0,
        })
    }

    pub(super) fn set_number(&mut self, number: u32) {
        self.number = first_words(0, number, SendOpcode::NOP, 0, 0);
    }

    /// The [`first_words`] of the next request.
    #[inline(always)]
    pub(super) fn next_control(&self, opcode: SendOpcode, modifier: u8, segments: u8) -> u64 {
        self.number | first_words(self.written, 0, opcode, modifier, segments)
    }

    /// Goes back to the ring's start, as the card does in the reset state.
    pub(super) fn rewind(&mut self) {
        (self.written, self.finished) = (0, 0);
        self.memory.record::<{ record::SEND_POSTED }>().release(0);
    }

    /// The free blocks.
    #[inline(always)]
    pub(super) fn room(&self) -> usize {
        (self.blocks - self.written.wrapping_sub(self.finished)) as usize
    }

    /// The free blocks that lie in a [row](Ring::row).
    #[inline(always)]
    pub(super) fn free_row(&self) -> &[Slot<Block>] {
        let row = self.memory.row(self.written);
        row.split_at(row.len().min(self.room())).0
    }

    /// Writes requests for the first frames of `burst`, with up to `loan_room` buffers in all. It fails only if the
    /// very first cannot be sent.
    #[inline(always)]
    pub(super) fn write(
        &mut self,
        function: &Function,
        burst: &Burst,
        loan_room: usize,
    ) -> Result<Written, QueueError> {
        let writer = if burst.len() == 1 { self.packing.lone_writer } else { self.packing.writer };
        let written = self.write_row(writer, burst, 0, loan_room, function.longest_frame());
        if written.frames == burst.len() {
            Ok(written)
        } else {
            self.write_rest(function, burst, written, loan_room)
        }
    }

    /// Calls `writer` for frames that the card can do the first one's offloads for, as they are.
    #[inline(always)]
    pub(super) fn write_row(
        &mut self,
        writer: Writer,
        burst: &Burst,
        first: usize,
        most: usize,
        longest: usize,
    ) -> Written {
        let asks = burst.get(first).is_some_and(|leader| leader.offloads() != Offloads::new());
        let most = if asks && Offloads::are_in_use() { self.count_plain(burst, first, most) } else { most };
        writer(self, burst, first, most, longest)
    }

    /// It looks no further than one request can take, or a long burst would be read many times.
    #[inline(never)]
    fn count_plain(&self, burst: &Burst, first: usize, most: usize) -> usize {
        let Some(leader) = burst.get(first).filter(|leader| !leader.is_scattered()) else { return 0 };
        let frames = burst.frames_from(first).front(most.min(MOST_ENHANCED));
        frames.take_while(|&frame| frame.is_like(leader) && self.rules.is_plain(frame)).count()
    }

    /// Frames that are alike go in rows, which share the work of finding out what they need. Others go each by
    /// itself, and take a [`Plan`] only if they must.
    #[inline(never)]
    fn write_rest(
        &mut self,
        function: &Function,
        burst: &Burst,
        Written { frames: mut next, mut bytes }: Written,
        mut loan_room: usize,
    ) -> Result<Written, QueueError> {
        let (longest, inlines) = (function.longest_frame(), self.packing.longest_inlined != 0);
        while let Some(frame) = burst.get(next) {
            let (mut written, most) = (Written::default(), loan_room - next);
            if frame.is_within(self.rules.direct) {
                // The first row has been tried.
                if next != 0 && (inlines || burst.get(next + 1).is_some_and(|second| second.is_like(frame))) {
                    written = self.write_row(self.packing.writer, burst, next, most, longest);
                }
                if written.frames == 0 {
                    written = (self.packing.each_writer)(
                        self,
                        burst,
                        next,
                        if inlines { most.min(1) } else { most },
                        longest,
                    );
                }
            }
            if written.frames == 0 {
                match self.write_planned(function, frame, most) {
                    Ok(buffers @ 1..) => loan_room -= buffers - 1,
                    Err(error) if next == 0 => return Err(error),
                    _ => break,
                }
                written = Written { frames: 1, bytes: frame.len() };
            }
            (next, bytes) = (next + written.frames, bytes + written.bytes);
        }
        Ok(Written { frames: next, bytes })
    }

    /// The segment at `index` of the next request.
    #[inline(always)]
    pub(super) fn segment_index(&self, index: usize) -> u32 {
        self.written.wrapping_mul(SEGMENTS_PER_BLOCK as u32).wrapping_add(index as u32)
    }

    /// Makes the data segment for that many bytes, at an offset in the pool.
    #[inline(always)]
    pub(super) fn pointer_to(&self) -> impl Fn(u32, usize) -> Segment + use<> {
        let (pool, key) = (self.pool, self.key);
        move |offset, length| data_segment(pool + u64::from(offset), length, key)
    }

    /// Ends the next request, of that many segments, by writing its first.
    #[inline(always)]
    pub(super) fn finish_request(&mut self, opcode: SendOpcode, modifier: u8, segments: usize) {
        self.last_control = self.next_control(opcode, modifier, segments as u8);
        let block = self.memory.slot::<Block>(self.written);
        block.write_bytes::<CONTROL, 8>(self.last_control.to_ne_bytes());
        block.write_bytes::<CONTROL_FLAGS, 8>([0; 8]);
        self.written = self.written.wrapping_add(segments.div_ceil(SEGMENTS_PER_BLOCK) as u32);
    }

    /// Writes the requests for any frame, and returns how many buffers it has; or 0 if there is no room, in the
    /// ring or for that many more loans.
    fn write_planned(
        &mut self,
        function: &Function,
        frame: Frame<'_>,
        loan_room: usize,
    ) -> Result<usize, QueueError> {
        let plan = &mut Plan::new();
        self.rules.plan(function, frame, plan)?;
        if plan.blocks > self.room() || plan.buffers > loan_room {
            return Ok(0);
        }
        match &plan.cut {
            Some(cut) => (cut.write)(self, frame, plan),
            None => self.write_request(frame, plan, plan.inlined..frame.len()),
        }
        Ok(plan.buffers)
    }

    /// Writes one request, for the plan's header and then the `part` of the frame. There must be room.
    pub(super) fn write_request(&mut self, frame: Frame<'_>, plan: &Plan, part: Range<usize>) {
        let (mut skip, mut left, mut segments) = (part.start, part.len(), plan.fixed_segments());
        self.memory.slot(self.segment_index(1)).write(plan.ethernet);
        let [_, _, header @ ..] = &plan.header;
        for (index, &segment) in (2..segments).zip(header.as_chunks().0) {
            self.memory.slot::<Segment>(self.segment_index(index)).write(segment);
        }
        for piece in frame.pieces() {
            let skipped = skip.min(piece.len());
            let length = left.min(piece.len() - skipped);
            (skip, left) = (skip - skipped, left - length);
            // An empty data segment would mean 2 GiB to the card.
            if length != 0 {
                let data = self.pointer_to()(piece.offset() + skipped as u32, length);
                self.memory.slot(self.segment_index(segments)).write(data);
                segments += 1;
            }
        }
        self.finish_request(plan.opcode, 0, segments);
    }

    /// Asks for a completion of the last request, and returns that request's index.
    #[inline(always)]
    pub(super) fn signal_last(&mut self) -> u16 {
        let mut control: ControlSegment = zerocopy::transmute!([self.last_control, 0]);
        let index = control.set_signalled(true).index();
        let [_, flags]: [[u8; 8]; 2] = zerocopy::transmute!(control);
        self.memory.slot::<Block>(index.into()).write_bytes::<CONTROL_FLAGS, 8>(flags);
        index
    }

    /// Hands all that was written to the card.
    ///
    /// # Safety
    ///
    /// `hal` and `doorbells` are this queue's, and every buffer that the requests name is on loan.
    #[inline(always)]
    pub(super) unsafe fn submit(&mut self, hal: &impl Hal, doorbells: DoorbellPage) {
        // A card that misses the doorbell reads the record, so the requests must be there before it.
        self.memory.announce::<{ record::SEND_POSTED }>(hal, self.written);
        // SAFETY: the caller's promise.
        unsafe { doorbells.ring64::<{ offset::SEND }>(hal, u64::from_be(self.last_control)) };
    }
}

/// The first eight bytes of a control segment, as they are in memory.
#[inline(always)]
pub(super) fn first_words(index: u32, queue: u32, opcode: SendOpcode, modifier: u8, segments: u8) -> u64 {
    // Each word is made alone, or the compiler would join and split them.
    let [first, ..]: [u32; 4] = zerocopy::transmute!(
        *{ ControlSegment::ZERO }.set_opmod(modifier).set_index(index as u16).set_opcode(opcode)
    );
    let [_, second, ..]: [u32; 4] =
        zerocopy::transmute!(*{ ControlSegment::ZERO }.set_queue_number(queue).set_segments(segments));
    zerocopy::transmute!([first, second])
}

/// The Ethernet segment for plain checksums.
#[inline(always)]
pub(super) fn with_offloads(offloads: Offloads) -> EthernetSegment {
    *{ EthernetSegment::ZERO }.set_cs_flags(offloads.checksum_flags())
}
