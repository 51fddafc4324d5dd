//! The receive ring: taking completions and posting buffers.

use mlx_regs::completion::{CompletionOpcode, CompletionSyndrome};
use mlx_regs::doorbell::record;
use mlx_regs::work_request::{DataSegment, SEGMENT_SIZE};

use super::striding::{self, STRIDES, Striding};
use super::{ReceiveConfig, ReceiveCounters};
use crate::device::{ClockReader, Control, Id};
use crate::dma::{Exchange, Pool, PrivateSlice, ReceiveInfo, Ring, Shared, Slot, Tails, Timestamp};
use crate::ethernet::steering::interface::InterfaceOptions;
use crate::ethernet::work_queue::{ADDRESS, data_segment};
use crate::hal::Hal;
use crate::queue::{Completions, Function, Stamp};
use crate::{Error, QueueError};

/// One of the card's RQs, and the TIR that leads straight to it.
#[derive(Clone, Copy, Default)]
pub(super) struct Input {
    pub(super) queue: Id,
    pub(super) interface: Id,
}

/// A cyclic ring of requests, each a scatter list for one frame. They are taken back in order.
pub(super) struct ReceiveRing {
    pub(super) memory: Ring,
    pub(super) completions: Completions,
    pub(super) function: Shared<Function>,
    pub(super) input: Input,
    pub(super) more_inputs: Option<PrivateSlice<Input>>,
    /// Whether the card's raw checksums cover tags and padding too.
    pub(super) sums_whole_frames: bool,
    pub(super) striding: Option<Striding>,
    /// For merged frames whose completion has no time.
    pub(super) clock: ClockReader,
    /// Its last reading, after the count of frames at that time.
    pub(super) clock_reading: Option<(u64, Timestamp)>,
    pub(super) options: InterfaceOptions,
    pub(super) depth: u32,
    pub(super) buffers_per_frame: usize,
    /// The first buffer of each request is a loan, and these are the others. They are of the queue's pool.
    tails: Option<Tails>,
    /// What an option does before each row.
    pub(super) arrange: Option<Arrange>,
    /// What an option that also arranges does to that many frames, which have just been taken.
    pub(super) mend: Option<fn(&mut Self, Exchange<'_>, usize)>,
    /// The bits of a completion's last word that must be as expected, as they are in memory.
    checked: u32,
    /// The gap that is worth a refill.
    pub(super) refill_batch: u32,
    /// The requests ever posted, and those of them that have completed. Both wrap.
    pub(super) posted: u32,
    pub(super) completed: u32,
    pub(super) counters: ReceiveCounters,
    pub(super) failure: Option<QueueError>,
}

type Arrange = fn(&mut ReceiveRing, &dyn Hal, Exchange<'_>, Stamp) -> Result<Next, QueueError>;

/// How receiving goes on.
pub(super) enum Next {
    /// With the completion in front, which is as it was.
    Take,
    /// Another is in front now.
    LookAgain,
    Stop,
}

impl ReceiveRing {
    /// The longest frame takes that many `buffers`.
    pub(super) fn new(
        control: &Control,
        pool: &Pool,
        config: &ReceiveConfig<'_>,
        buffers: usize,
        completions: Completions,
    ) -> Result<Self, Error> {
        let (log_scale, buffers_per_frame, in_tail) = match config.striding {
            Some(_) => (striding::log_scale(control), striding::SEGMENTS, 0),
            None => (0, buffers, buffers - 1),
        };
        let (depth, stride) = (config.requests(buffers) >> log_scale, buffers_per_frame.next_power_of_two());
        let size =
            pool.buffer_size() | if config.start_padding { DataSegment::START_PADDING as usize } else { 0 };
        let memory = Ring::new(&control.platform, depth * stride * SEGMENT_SIZE)?;
        // Only the addresses change from here on.
        for (index, slot) in memory.run(0).iter().enumerate() {
            let used = index & (stride - 1) < buffers_per_frame;
            slot.write(if used {
                data_segment(0, size, control.common.memory_key)
            } else {
                data_segment(0, 0, control.common.end_of_list)
            });
        }
        // Like Linux, it counts requests only within the ring.
        let checked = Stamp::with(|bits| {
            bits.set_wqe_counter((depth - 1) as u16)
                .set_opcode(CompletionOpcode(!0))
                .set_format(!0)
                .set_owner(true)
        });
        Ok(Self {
            memory,
            completions,
            function: control.function.clone(),
            input: Input::default(),
            more_inputs: None,
            options: InterfaceOptions {
                accept_own_frames: config.accept_own_frames,
                ..InterfaceOptions::default()
            },
            sums_whole_frames: control.info.ethernet.cqe_checksum_full(),
            striding: None,
            clock: control.clock_reader(),
            depth: depth as u32,
            buffers_per_frame,
            tails: if in_tail == 0 {
                None
            } else {
                Some(Tails::new(&control.platform, pool, depth as u32, in_tail)?)
            },
            arrange: None,
            mend: None,
            clock_reading: None,
            checked: checked.0.to_be(),
            refill_batch: (depth as u32 / 8).clamp(1, 64),
            posted: 0,
            completed: 0,
            counters: ReceiveCounters::default(),
            failure: None,
        })
    }

    /// The segments from one request to the next.
    pub(super) fn stride(&self) -> usize {
        self.buffers_per_frame.next_power_of_two()
    }

    /// The most frames that `requests` take.
    pub(super) fn in_frames(&self, requests: u32) -> usize {
        requests as usize * if self.striding.is_some() { STRIDES } else { 1 }
    }

    #[inline(always)]
    pub(super) fn check_running(&self) -> Result<(), QueueError> {
        self.function.check_open()?;
        if let Some(error) = &self.failure { Err(*error) } else { Ok(()) }
    }

    #[inline(always)]
    pub(super) fn vacant(&self) -> u32 {
        self.depth - self.posted.wrapping_sub(self.completed)
    }

    /// Takes completions until the burst is full.
    #[inline(always)]
    pub(super) fn take<H: Hal>(&mut self, hal: &H, exchange: &mut Exchange<'_>) {
        exchange.start_receiving();
        if self.arrange.is_none() {
            self.take_row(hal, exchange);
        }
        if !exchange.burst().is_full() && self.completions.peek().is_some() {
            self.take_rest(hal, exchange.reborrow());
        }
    }

    /// Goes on by rows and single completions. It ends whatever the card writes, since each completion uses up a posted request, and
    /// none is arranged twice.
    #[inline(never)]
    fn take_rest<H: Hal>(&mut self, hal: &H, mut exchange: Exchange<'_>) {
        let mut arranged = false;
        while !exchange.burst().is_full()
            && let Some(stamp) = self.completions.peek()
        {
            let mut next = match self.arrange {
                Some(arrange) if !arranged => arrange(self, hal, exchange.reborrow(), stamp),
                _ => Ok(Next::Take),
            };
            arranged = matches!(next, Ok(Next::LookAgain));
            if matches!(next, Ok(Next::Take)) {
                let before = exchange.burst().len();
                if self.take_row(hal, &mut exchange) == 0 {
                    next = self.take_single(hal, exchange.reborrow(), stamp).map(|()| Next::Take);
                }
                if let Some(mend) = self.mend {
                    let count = exchange.burst().len() - before;
                    mend(self, exchange.reborrow(), count);
                }
            }
            match next {
                Ok(Next::Take | Next::LookAgain) => {}
                Ok(Next::Stop) => break,
                Err(error) => {
                    self.failure = Some(error);
                    return warning!("receive queue: {}", error);
                }
            }
        }
    }

    /// Takes the next completions while they are those of the oldest requests, each for a good frame within one
    /// buffer, and returns how many. One comparison checks the owner, kind, format and request.
    #[inline(always)]
    fn take_row<H: Hal>(&mut self, hal: &H, exchange: &mut Exchange<'_>) -> usize {
        let first = Stamp::with(|next| {
            next.set_wqe_counter(self.completed as u16)
                .set_opcode(CompletionOpcode::RECEIVED)
                .set_owner(self.completions.owner())
        });
        // The loans are counted as the requests are, so within a row this carries nowhere.
        let (mut awaited, step) = (first.0.to_be(), Stamp::with(|one| one.set_wqe_counter(1)).0.to_be());
        let (slots, checked) = (self.completions.run(), self.checked);
        // SAFETY: a slot has a length only if it is the completion of the oldest request that is left.
        let (count, bytes) = unsafe {
            exchange.accept_row(
                hal,
                slots,
                #[inline(always)]
                |slot| {
                    if (slot.acquire().to_be() ^ awaited) & checked != 0 {
                        return None;
                    }
                    awaited = awaited.wrapping_add(step);
                    hal.read_barrier();
                    Some(slot.byte_count())
                },
                ReceiveInfo::read_from,
            )
        };
        self.advance(count, bytes);
        count
    }

    /// Takes the completion that ends in `stamp`, for a frame of any number of buffers, or none.
    fn take_single<H: Hal>(
        &mut self,
        hal: &H,
        mut exchange: Exchange<'_>,
        stamp: Stamp,
    ) -> Result<(), QueueError> {
        let entry = self.completions.entry(hal);
        let length = self.examine(hal, stamp, entry.byte_count(), exchange.burst().pool().buffer_size())?;
        // SAFETY: the card has completed the oldest request, and the tails are this queue's.
        unsafe {
            exchange.accept_scattered(
                hal,
                self.tails.as_mut(),
                self.completed,
                length,
                ReceiveInfo::of(entry),
            )
        };
        self.counters.dropped = self.counters.dropped.wrapping_add((length == 0).into());
        self.advance(1, length);
        Ok(())
    }

    /// Checks that a completion is the oldest request's, and gives its frame's length, or 0 for no frame.
    fn examine(
        &self,
        hal: &(impl Hal + ?Sized),
        stamp: Stamp,
        byte_count: u32,
        buffer_size: usize,
    ) -> Result<usize, QueueError> {
        let fields = stamp.fields();
        let length = match (fields.opcode(), fields.format()) {
            (CompletionOpcode::RECEIVED, 0) => byte_count as usize,
            (CompletionOpcode::RECEIVE_ERROR, _) => match self.completions.error(hal, stamp) {
                // After any other error the queue runs on.
                error @ QueueError::Failed {
                    syndrome:
                        CompletionSyndrome::LOCAL_OPERATION
                        | CompletionSyndrome::LOCAL_PROTECTION
                        | CompletionSyndrome::FLUSHED,
                    ..
                } => return Err(error),
                _ => 0,
            },
            _ => return Err(QueueError::Corrupt { field: "kind", value: stamp.0 }),
        };
        let request = u32::from(fields.wqe_counter());
        if self.posted == self.completed || (request ^ self.completed) & (self.depth - 1) != 0 {
            return Err(QueueError::Corrupt { field: "request number", value: request });
        }
        if length > self.buffers_per_frame * buffer_size {
            return Err(QueueError::Corrupt { field: "length", value: length as u32 });
        }
        Ok(length)
    }

    #[inline(always)]
    fn advance(&mut self, requests: usize, bytes: usize) {
        self.completions.advance(requests);
        self.completed = self.completed.wrapping_add(requests as u32);
        self.counters.bytes = self.counters.bytes.wrapping_add(bytes as u64);
    }

    /// Fills the ring while the pool has buffers.
    #[inline(always)]
    pub(super) fn refill<H: Hal>(&mut self, hal: &H, mut exchange: Exchange<'_>) {
        let vacant = self.vacant() as usize;
        if self.buffers_per_frame != 1 || self.post(hal, &mut exchange, vacant, 1) != vacant {
            return self.refill_rest(hal, exchange);
        }
        self.announce(hal);
    }

    #[inline(always)]
    fn announce(&self, hal: &impl Hal) {
        // The card must see the addresses, and the room in the completion queue, before the count.
        self.memory.announce::<{ record::RECEIVE_POSTED }>(hal, self.posted);
    }

    /// The same, for any kind of ring and from any place in it.
    #[inline(never)]
    pub(super) fn refill_rest<H: Hal>(&mut self, hal: &H, mut exchange: Exchange<'_>) {
        if self.striding.is_some() {
            // Its requests need no buffers.
            self.posted = self.completed.wrapping_add(self.depth);
        }
        let stride = self.stride();
        while let vacant @ 1.. = self.vacant() {
            let (next, mut ready) = (self.posted, vacant as usize);
            if let Some(tails) = &mut self.tails
                && tails.lacks_any()
            {
                let second = next.wrapping_mul(stride as u32) + 1;
                let describe =
                    |index: usize, address| point(self.memory.slot(second + index as u32), address);
                // SAFETY: the tails are this queue's.
                unsafe { exchange.lend_tail(hal, tails, next, describe) };
                ready = (0..vacant).take_while(|&ahead| tails.is_whole(next.wrapping_add(ahead))).count();
            }
            if self.post(hal, &mut exchange, ready, stride) == 0
                // SAFETY: the tails are this queue's, and with nothing posted those are still the vacant requests.
                && !self.tails.as_mut().is_some_and(|tails| unsafe { exchange.release_tails(tails, next, vacant) })
            {
                break;
            }
        }
        self.announce(hal);
    }

    /// Gives up to `most` requests their first buffers, as far as the end of the ring, and returns how many.
    /// `stride` is a power of two.
    #[inline(always)]
    fn post<H: Hal>(&mut self, hal: &H, exchange: &mut Exchange<'_>, most: usize, stride: usize) -> usize {
        let segments = self.memory.run(self.posted.wrapping_mul(stride as u32));
        let lent = exchange.lend_empty(
            hal,
            most.min(segments.len() >> stride.trailing_zeros()),
            // SAFETY: the index is that of a request that lies within the segments.
            #[inline(always)]
            |index, address| point(unsafe { segments.get_unchecked(index * stride) }, address),
        );
        self.posted = self.posted.wrapping_add(lent as u32);
        lent
    }
}

/// Only a segment's address ever changes.
#[inline(always)]
fn point(segment: &Slot<DataSegment>, address: u64) {
    segment.write_bytes::<ADDRESS, 8>(address.to_be_bytes());
}
