//! A queue pair's send ring, as whoever posts to it sees it.

use core::sync::atomic::Ordering::Relaxed;

use mlx_regs::shared_receive::ExtendedSegment;
use mlx_regs::transport::{AtomicSegment, Fence, InlineSegment};
use mlx_regs::work_request::{BLOCK_SIZE, ControlSegment, SEGMENT_SIZE, SendOpcode};
use zerocopy::IntoBytes;

use super::request::{Data, Target};
use super::room::Room;
use super::sent::{self, Common, KEPT_BETWEEN, Kind, Record, Sent};
use super::ticket::Ticket;
use super::writer::{BLOCK_SEGMENTS, Block, FIRST_INLINE, Writer};
use crate::dma::handover::{self, Giver};
use crate::dma::try_lock::TryLock;
use crate::dma::{Platform, Ring, Shared, Use};
use crate::hal::Hal;
use crate::queue::NUMBER_MASK;
use crate::rdma::memory::domain::DomainFacts;
use crate::rdma::{Buffer, Completion, RdmaError, Refused, Request, Span};
use crate::{Error, MemoryNeeds, QueueError};

/// The card keeps a read while it waits for the answer, and has 512 bytes for that.
const MOST_READ_SEGMENTS: usize = 32;
/// Twice the longest request, which therefore fits behind any silent ones that have asked for no completion.
pub(crate) const FEWEST_BLOCKS: usize = 32;

/// A request that another module lays out. It completes as [`Done`](crate::rdma::Outcome::Done).
pub(crate) struct RawRequest {
    pub(crate) opcode: SendOpcode,
    pub(crate) modifier: u8,
    pub(crate) immediate: u32,
    pub(crate) id: u64,
    pub(crate) signalled: bool,
    /// What it waits for, beside what the request before it has asked.
    pub(crate) fence: Fence,
    /// What the next one must wait for.
    pub(crate) next_fence: Fence,
    /// What it names, until it is retired.
    pub(crate) keeps: Option<Use>,
    /// With whether its success closes the key.
    pub(crate) ticket: Option<(Ticket, bool)>,
}

impl RawRequest {
    pub(crate) const fn new(opcode: SendOpcode) -> Self {
        Self {
            opcode,
            modifier: 0,
            immediate: 0,
            id: 0,
            signalled: true,
            fence: Fence::NONE,
            next_fence: Fence::NONE,
            keeps: None,
            ticket: None,
        }
    }
}

/// The weakest fence that waits for all that either does.
#[inline(always)]
pub(crate) fn both_fences(one: Fence, other: Fence) -> Fence {
    match (one, other) {
        (Fence::NONE, only) | (only, Fence::NONE) => only,
        (Fence::STRONG, _) | (_, Fence::STRONG) => Fence::STRONG,
        _ if one == other => one,
        _ => Fence::SMALL_AND_READS,
    }
}

/// Where the next request goes. It is a copy, so that a run of requests can keep it in registers, and is good
/// for its own ring until that is committed to or restarted.
#[derive(Clone, Copy)]
pub(crate) struct Cursor {
    pub(crate) head: u32,
    /// The blocks before it are known to be free. It may lie behind the head.
    limit: u32,
    /// What the next request's [`Record::after`] is.
    after: u32,
    fence: Fence,
    /// The last request's control segment without its immediate. As bytes, it would not stay in registers.
    last: [u32; 3],
}

impl Cursor {
    #[inline(always)]
    pub(crate) fn last(&self) -> ControlSegment {
        let [first, second, third] = self.last;
        zerocopy::transmute!([first, second, third, 0])
    }
}

/// Positions count blocks, and wrap.
pub(crate) struct Sends {
    /// An alias of the one that `records` keeps.
    pub(crate) ring: Ring,
    pub(crate) number: u32,
    records: Giver<Record, Common>,
    after: u32,
    /// What the next request must wait for.
    fence: Fence,
    /// How many silent blocks in a row call for a hidden completion.
    most_silent: u16,
    /// In a shared CQ. Each request takes some, so a cursor knows of no free blocks: `ahead` is 0, and else all ones.
    room: Option<Shared<Room>>,
    ahead: u32,
    most_segments: usize,
    /// The card would report a longer one as sent, and drop it.
    longest_datagram: u16,
    buffer_key: u32,
    has_atomics: bool,
    platform: Platform,
}

impl Sends {
    pub(crate) const fn memory(blocks: usize, atomics: bool) -> MemoryNeeds {
        MemoryNeeds::coherent(Ring::memory_with_tail(blocks * BLOCK_SIZE, blocks * atomics as usize))
            .plus(handover::memory::<Record, Common>(blocks))
    }

    /// `blocks` is a power of two, from [`FEWEST_BLOCKS`].
    pub(crate) fn new(
        platform: &Platform,
        domain: DomainFacts,
        blocks: usize,
        most_segments: usize,
        atomics: bool,
        longest_datagram: u16,
    ) -> Result<(Self, Sent), Error> {
        let atomics = domain.atomics.filter(|_| atomics);
        let ring = Ring::with_tail(platform, blocks * BLOCK_SIZE, atomics.map_or(0, |_| blocks))?;
        let common = Common { ring, atomics, failure: TryLock::new(None), paid: 0.into() };
        let (records, taker) = handover::handover(platform, blocks, |_| Record::default(), common)?;
        let sends = Self {
            // SAFETY: `records` keeps the ring, and only its tail is used through that.
            ring: unsafe { records.end().common().ring.alias() },
            number: 0,
            records,
            after: 0,
            fence: Fence::NONE,
            most_silent: (blocks / 2) as u16,
            room: None,
            ahead: u32::MAX,
            most_segments,
            longest_datagram,
            buffer_key: domain.buffer_key,
            has_atomics: atomics.is_some(),
            platform: platform.clone(),
        };
        Ok((sends, Sent(taker)))
    }

    /// Has each request take room in a shared CQ, an entry for each of its blocks.
    pub(crate) fn take_room_in(&mut self, room: Shared<Room>) {
        (self.room, self.ahead) = (Some(room), 0);
    }

    pub(crate) fn blocks(&self) -> usize {
        self.records.end().len() as usize
    }

    #[inline(always)]
    pub(crate) fn head(&self) -> u32 {
        self.records.head()
    }

    /// Requests that are written from here count once it is [committed](Self::commit).
    #[inline(always)]
    pub(crate) fn cursor(&self) -> Cursor {
        let Self { after, fence, .. } = *self;
        Cursor { head: self.head(), limit: self.records.limit(self.ahead), after, fence, last: [0; 3] }
    }

    /// Writes a request. The card is not told yet.
    #[inline(always)]
    pub(crate) fn push<S>(
        &mut self,
        hal: &impl Hal,
        at: &mut Cursor,
        request: Request<'_, S>,
    ) -> Result<(), Refused<Option<Buffer>, RdmaError>> {
        let Request { opcode, target, mut data, .. } = request;
        let reading = opcode == SendOpcode::RDMA_READ;
        if let Err(error) = self.admit(at, &target, request.queue, &data, reading) {
            return Err(Refused { error, returned: data.into_buffer() });
        }
        let mut kind = if request.signalled { Kind::Signalled } else { Kind::Silent };
        let mut writer = Writer::new(&self.ring, at.head);
        if let Some(number) = request.queue {
            writer.bytes({ ExtendedSegment::ZERO }.set_xrc_srqn(number).as_bytes());
        }
        match target {
            Target::Peer => {}
            Target::Memory(place) => writer.remote(place),
            Target::Datagram(destination) => writer.bytes(destination.0.as_bytes()),
            Target::Word { place, swap_or_add, compare } => {
                let address = self.ring.tail_address(self.records.end().index(at.head));
                writer.remote(place);
                writer
                    .bytes({ AtomicSegment::ZERO }.set_swap_add(swap_or_add).set_compare(compare).as_bytes());
                writer.span(Span { address, length: size_of::<u64>() as u32, key: self.buffer_key });
                kind = Kind::Atomic;
            }
        }
        match &mut data {
            Data::Inline(bytes) => writer.inline(bytes),
            Data::Span(span) => writer.span(*span),
            Data::List(spans) => spans.iter().for_each(|&span| writer.span(span)),
            Data::Buffer(buffer) => {
                buffer.clean(hal);
                writer.span(Span {
                    address: buffer.address(),
                    length: buffer.len() as u32,
                    key: self.buffer_key,
                });
                kind = if reading { Kind::Filling } else { Kind::Signalled };
            }
        }
        let mut control = ControlSegment::ZERO;
        control
            .set_opcode(opcode)
            .set_imm(request.immediate)
            .set_solicited(request.solicited)
            .set_fence(if request.fenced { both_fences(at.fence, Fence::READS) } else { at.fence });
        writer.finish(control.set_queue_number(self.number).set_signalled(kind != Kind::Silent));
        let record = self.record(at, request.id, kind, &control, Fence::NONE);
        if kind != Kind::Silent {
            record.buffer = data.into_buffer();
        }
        Ok(())
    }

    /// The same for one whose segments after the control segment are `parts`, each of whole segments.
    pub(crate) fn push_raw(
        &mut self,
        at: &mut Cursor,
        request: RawRequest,
        parts: &[&[u8]],
    ) -> Result<(), RdmaError> {
        let segments = 1 + parts.iter().map(|part| part.len() / SEGMENT_SIZE).sum::<usize>();
        RdmaError::check_count("segments in a request", segments as u64, self.most_segments as u64)?;
        self.check_room(at, segments)?;
        let mut writer = Writer::new(&self.ring, at.head);
        parts.iter().for_each(|part| writer.bytes(part));
        let mut control = ControlSegment::ZERO;
        control.set_opcode(request.opcode).set_opmod(request.modifier).set_imm(request.immediate);
        control.set_fence(both_fences(at.fence, request.fence)).set_signalled(request.signalled);
        writer.finish(control.set_queue_number(self.number));
        let kind = if request.signalled { Kind::Keeping } else { Kind::SilentlyKeeping };
        let record = self.record(at, request.id, kind, &control, request.next_fence);
        record.closes = matches!(request.ticket, Some((_, true)));
        (record.keeps, record.ticket) = (request.keeps, request.ticket.map(|(ticket, _)| ticket));
        if !request.signalled {
            at.after |= KEPT_BETWEEN;
        }
        Ok(())
    }

    #[inline(always)]
    fn admit(
        &mut self,
        at: &Cursor,
        target: &Target<'_>,
        queue: Option<u32>,
        data: &Data<'_>,
        reading: bool,
    ) -> Result<(), RdmaError> {
        let header = match target {
            Target::Peer => 1,
            Target::Memory(_) => 2,
            Target::Word { .. } if !self.has_atomics => return Err(RdmaError::NoAtomics),
            Target::Word { .. } | Target::Datagram(_) => 4,
        };
        let header = header + usize::from(queue.is_some());
        RdmaError::check_address(queue.unwrap_or(0) <= NUMBER_MASK, "an SRQ's number has 24 bits")?;
        let body = match data {
            Data::Inline([]) => 0,
            Data::Inline(bytes) if bytes.len() < FIRST_INLINE => 1,
            Data::Inline(bytes) => {
                let most = (self.most_segments - header) * SEGMENT_SIZE - InlineSegment::SIZE;
                RdmaError::check_count("inline bytes", bytes.len() as u64, most as u64)?;
                (bytes.len() + InlineSegment::SIZE).div_ceil(SEGMENT_SIZE)
            }
            Data::List(spans) => {
                let most =
                    if reading { self.most_segments.min(MOST_READ_SEGMENTS) } else { self.most_segments };
                RdmaError::check_count("spans", spans.len() as u64, (most - header) as u64)?;
                spans.len()
            }
            Data::Buffer(buffer) if !buffer.is_of(&self.platform) => return Err(RdmaError::WrongDomain),
            Data::Span(_) | Data::Buffer(_) => 1,
        };
        if let Target::Datagram(_) = target {
            RdmaError::check_count("bytes in a datagram", data.len(), self.longest_datagram.into())?;
        }
        self.check_room(at, header + body)
    }

    #[inline(always)]
    fn check_room(&mut self, at: &Cursor, segments: usize) -> Result<(), RdmaError> {
        let end = at.head.wrapping_add(segments.div_ceil(BLOCK_SEGMENTS) as u32);
        if at.limit.wrapping_sub(end) as i32 >= 0 || self.make_room(end) {
            Ok(())
        } else {
            Err(self.refusal())
        }
    }

    /// Whether the blocks before `end` are free after all, and have their room in a shared CQ.
    #[cold]
    fn make_room(&mut self, end: u32) -> bool {
        if (self.records.limit(u32::MAX).wrapping_sub(end) as i32) < 0 {
            return false;
        }
        let paid = &self.records.end().common().paid;
        let owed = end.wrapping_sub(paid.load(Relaxed));
        if let Some(room) = self.room.as_ref().filter(|_| owed as i32 > 0) {
            let Ok(left) = room.take(owed) else { return false };
            paid.store(end, Relaxed);
            // Silent requests keep their room until a later completion, which an idle connection never has.
            // So they get only half of it.
            self.most_silent = if left < room.whole / 2 { 1 } else { (self.blocks() / 2) as u16 };
        }
        true
    }

    #[cold]
    fn refusal(&self) -> RdmaError {
        let failure = self.records.end().common().failure.try_lock().and_then(|failure| *failure);
        failure.map_or(RdmaError::Full, RdmaError::Queue)
    }

    /// For a request whose room has been checked.
    #[inline(always)]
    fn record(
        &mut self,
        at: &mut Cursor,
        id: u64,
        kind: Kind,
        control: &ControlSegment,
        next_fence: Fence,
    ) -> &mut Record {
        let (position, blocks) = (at.head, control.segments().div_ceil(BLOCK_SEGMENTS as u8));
        for later in 1..blocks {
            // SAFETY: `check_room` found these blocks free.
            unsafe { self.records.vacant_at(position.wrapping_add(later.into())) }.kind = Kind::Continuation;
        }
        // SAFETY: as above.
        let record = unsafe { self.records.vacant_at(position) };
        (record.id, record.after, record.blocks, record.kind) = (id, at.after, blocks, kind);
        at.head = position.wrapping_add(blocks.into());
        let [first, second, third, _]: [u32; 4] = zerocopy::transmute!(*control);
        (at.fence, at.last) = (next_fence, [first, second, third]);
        if !kind.is_silent() {
            at.after = (at.head as u16).into();
        }
        record
    }

    /// Takes on the requests before `at`.
    ///
    /// Only a completion frees blocks, so a ring that filled with silent requests would stay full. Before
    /// it can, this asks for one. The caller never sees it.
    #[inline(always)]
    pub(crate) fn commit(&mut self, at: Cursor) {
        (self.after, self.fence) = (at.after, at.fence);
        let mut last = at.last();
        if !last.signalled() && (at.head as u16).wrapping_sub(at.after as u16) >= self.most_silent {
            let [_, _, flags, _]: [[u8; 4]; 4] = zerocopy::transmute!(*last.set_signalled(true));
            self.ring.slot::<Block>(last.index().into()).write_bytes::<8, 4>(flags);
            self.after = (at.head as u16).into();
        }
        // SAFETY: the cursor has moved only over blocks that `check_room` found free.
        unsafe { self.records.give_up_to(at.head) };
    }

    /// Refuses requests from now on, with the first reason given.
    pub(crate) fn stop(&mut self, reason: QueueError) {
        sent::stop(self.records.end(), reason);
    }

    /// Reports every request as flushed, and starts again from the first block.
    ///
    /// # Safety
    ///
    /// The card has forgotten the ring.
    pub(crate) unsafe fn restart(
        &mut self,
        sent: &mut Sent,
        hal: &impl Hal,
        report: &mut dyn FnMut(Completion),
    ) {
        // The books are right whenever `report` runs, which may panic.
        let paid = &self.records.end().common().paid;
        self.room.iter().for_each(|room| room.give_back(sent.room_taken()));
        while let Some(completion) = sent.flush(hal) {
            paid.store(sent.tail(), Relaxed);
            report(completion);
        }
        paid.store(0, Relaxed);
        (self.after, self.fence) = (0, Fence::NONE);
        self.records.restart(&mut sent.0, |_| Record::default());
    }

    /// Takes requests, now that the card does.
    pub(crate) fn open(&mut self) {
        let end = self.records.end();
        end.common().failure.try_lock().into_iter().for_each(|mut failure| *failure = None);
        end.set_capacity(end.len());
    }
}
