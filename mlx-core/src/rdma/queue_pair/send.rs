//! A queue pair's send ring, as whoever posts to it sees it.

use core::sync::atomic::Ordering::Relaxed;

use mlx_regs::resource::MemoryKeyContext;
use mlx_regs::shared_receive::ExtendedSegment;
use mlx_regs::transport::{AtomicSegment, Fence, InlineSegment, RegistrationSegment};
use mlx_regs::work_request::{BLOCK_SIZE, ControlSegment, SEGMENT_SIZE, SendOpcode};
use zerocopy::IntoBytes;

use super::request::{Data, Head, Target};
use super::room::Room;
use super::sent::{self, BUFFER_BETWEEN, Common, KEPT_BETWEEN, Kind, Record, Sent};
use super::ticket::Ticket;
use super::writer::{self, Block, FIRST_INLINE, Writer};
use crate::dma::handover::{self, Giver};
use crate::dma::try_lock::TryLock;
use crate::dma::{Platform, Ring, Shared, Use};
use crate::hal::Hal;
use crate::queue::NUMBER_MASK;
use crate::rdma::memory::domain::DomainFacts;
use crate::rdma::{Buffer, Completion, RdmaError, Refused, Request, Span};
use crate::{Error, MemoryNeeds, QueueError};

/// The card keeps a read while it waits for the answer, and has 512 bytes for that.
pub(super) const MOST_READ_SEGMENTS: usize = 32;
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

/// How a change of a key is posted.
#[derive(Clone, Copy)]
pub(crate) struct KeyRequest {
    pub(crate) id: u64,
    pub(crate) signalled: bool,
    pub(crate) fence: Fence,
}

impl KeyRequest {
    /// What the request after it must wait for.
    pub(crate) const NEXT_FENCE: Fence = Fence::SMALL;
}

impl From<KeyRequest> for RawRequest {
    fn from(KeyRequest { id, signalled, fence }: KeyRequest) -> Self {
        Self { id, signalled, fence, next_fence: KeyRequest::NEXT_FENCE, ..Self::new(SendOpcode::UMR) }
    }
}

pub(crate) type KeyParts<'a> = (u32, &'a RegistrationSegment, &'a MemoryKeyContext, &'a [Block]);
pub(crate) type Kept = (Option<Use>, Option<Ticket>, bool);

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

/// Why a request is refused.
enum Lack {
    Room,
    Atomics,
    /// The peer can have no SRQ of that number.
    Queue,
    /// For a datagram of that many bytes.
    Mtu(u64),
}

/// Where the next request goes. It is a copy, so that a run of requests can keep it in registers, and is good
/// for its own ring until that is committed to or restarted.
#[derive(Clone, Copy)]
pub(crate) struct Cursor {
    pub(crate) head: u32,
    /// The blocks before it are known to be free. It may lie behind the head.
    limit: u32,
    /// What the next request's [`Record::after`] is.
    pub(crate) after: u32,
    /// The last request's control segment, for a lone one. A run of them never looks at it, and so does not keep it.
    pub(crate) last: ControlSegment,
}

/// Positions count blocks, and wrap.
pub(crate) struct Sends {
    /// An alias of the one that `records` keeps.
    pub(crate) ring: Ring,
    pub(crate) number: u32,
    /// The first half of a control segment that has only that number, as it is in memory.
    named: u64,
    records: Giver<Record, Common>,
    after: u32,
    /// What the request at the head must wait for. With `None` that is nothing, and no later one has a fence to pass on.
    fence: Option<Fence>,
    /// How many silent blocks in a row can do without a hidden completion.
    most_silent: u32,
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
            named: 0,
            records,
            after: 0,
            fence: None,
            most_silent: blocks as u32 / 2 - 1,
            room: None,
            ahead: u32::MAX,
            most_segments,
            longest_datagram,
            buffer_key: domain.buffer_key,
            has_atomics: atomics.is_some(),
            platform: platform.clone(),
        };
        Ok((sends, Sent { records: taker, implied: 0, stops_at_failure: true }))
    }

    /// Has each request take room in a shared CQ, an entry for each of its blocks.
    pub(crate) fn take_room_in(&mut self, room: Shared<Room>) {
        (self.room, self.ahead) = (Some(room), 0);
    }

    /// Has it signal no request unasked, and take requests after a failure, for the card to flush.
    pub(super) fn leave_to_caller(&mut self, sent: &mut Sent) {
        (self.most_silent, sent.stops_at_failure) = (u32::MAX, false);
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
        Cursor {
            head: self.head(),
            limit: self.records.limit(self.ahead),
            after: self.after,
            last: ControlSegment::ZERO,
        }
    }

    /// Writes a request. The card is not told yet.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn push<S>(
        &mut self,
        hal: &impl Hal,
        at: &mut Cursor,
        request: Request<'_, S>,
    ) -> Result<(), Refused<Option<Buffer>, RdmaError>> {
        let Request { head, data, .. } = request;
        let (header, reading) = (head.segments(), head.opcode == SendOpcode::RDMA_READ);
        let kind = match head.target {
            Target::Word { .. } => Kind::Atomic,
            _ if head.signalled => Kind::Signalled,
            _ => Kind::Silent,
        };
        let refused = |error| Err(Refused { error, returned: None });
        // Each arm has its own copy of the rest, in which all that follows from its size is constant.
        let written = match data {
            Data::Inline(bytes) if (1..=FIRST_INLINE).contains(&bytes.len()) => self.write(
                at,
                &head,
                kind,
                (1, bytes.len() as u64),
                #[cfg_attr(not(debug_assertions), inline(always))]
                |writer| writer.inline(bytes),
            ),
            Data::Inline([]) => self.write(at, &head, kind, (0, 0), |_| {}),
            Data::Inline(bytes) => {
                let (segments, count) = (writer::inline_segments(bytes), bytes.len() as u64);
                if header + segments > self.most_segments {
                    let most = (self.most_segments - header) * SEGMENT_SIZE - InlineSegment::SIZE;
                    return refused(RdmaError::TooLarge { what: "inline bytes", count, most: most as u64 });
                }
                self.write(at, &head, kind, (segments, count), |writer| writer.inline(bytes))
            }
            Data::Span(span) => {
                let size = ((span.length != 0).into(), span.length.into());
                self.write(at, &head, kind, size, |writer| writer.span(span))
            }
            Data::List(spans) => {
                let most =
                    if reading { self.most_segments.min(MOST_READ_SEGMENTS) } else { self.most_segments };
                RdmaError::check_count("spans", spans.len() as u64, (most - header) as u64)
                    .or_else(refused)?;
                let size = (spans.iter().filter(|span| span.length != 0).count(), Span::sum(spans));
                self.write(at, &head, kind, size, |writer| spans.iter().for_each(|&span| writer.span(span)))
            }
            Data::Buffer(mut buffer) => {
                if !buffer.is_of(&self.platform) {
                    return Err(Refused { error: RdmaError::WrongDomain, returned: Some(buffer) });
                }
                let kind = match kind {
                    _ if reading => Kind::Filling,
                    Kind::Silent => Kind::SilentlySending,
                    _ => Kind::Sending,
                };
                buffer.clean(hal);
                let span =
                    Span { address: buffer.address(), length: buffer.len() as u32, key: self.buffer_key };
                let size = ((span.length != 0).into(), span.length.into());
                return match self.write(at, &head, kind, size, |writer| writer.span(span)) {
                    Ok(record) => {
                        drop(record.buffer.replace(buffer));
                        Ok(())
                    }
                    Err(lack) => Err(Refused { error: self.refusal(lack), returned: Some(buffer) }),
                };
            }
        };
        match written {
            Ok(_) => Ok(()),
            Err(lack) => refused(self.refusal(lack)),
        }
    }

    /// `body` writes the data, in that many segments, which fit a request.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn write(
        &mut self,
        at: &mut Cursor,
        head: &Head<'_>,
        kind: Kind,
        (segments, bytes): (usize, u64),
        body: impl FnOnce(&mut Writer<'_>),
    ) -> Result<&mut Record, Lack> {
        match head.target {
            _ if head.queue.is_some_and(|number| number > NUMBER_MASK) => return Err(Lack::Queue),
            Target::Word { .. } if !self.has_atomics => return Err(Lack::Atomics),
            Target::Datagram(_) if bytes > self.longest_datagram.into() => return Err(Lack::Mtu(bytes)),
            _ => {}
        }
        let blocks = writer::blocks(head.segments() + segments) as u32;
        if !self.has_room(at, blocks) {
            return Err(Lack::Room);
        }
        let mut writer = Writer::new(&self.ring, at.head);
        if let Some(number) = head.queue {
            writer.bytes({ ExtendedSegment::ZERO }.set_xrc_srqn(number).as_bytes());
        }
        match head.target {
            Target::Peer => {}
            Target::Memory(place) => writer.remote(place),
            Target::Datagram(destination) => writer.bytes(destination.0.as_bytes()),
            Target::Word { place, swap_or_add, compare } => {
                let address = self.ring.tail_address(self.records.end().index(at.head));
                writer.remote(place);
                writer
                    .bytes({ AtomicSegment::ZERO }.set_swap_add(swap_or_add).set_compare(compare).as_bytes());
                writer.span(Span { address, length: size_of::<u64>() as u32, key: self.buffer_key });
            }
        }
        body(&mut writer);
        let mut control = ControlSegment::ZERO;
        control.set_opcode(head.opcode).set_imm(head.immediate).set_solicited(head.solicited);
        control.set_fence(if head.fenced { Fence::READS } else { Fence::NONE });
        at.last = writer.finish(control.set_signalled(kind.is_signalled()), self.named);
        Ok(self.record(at, head.id, kind, blocks))
    }

    /// The same as [`push`](Self::push), for one whose segments after the control segment are `parts`.
    pub(crate) fn push_raw(
        &mut self,
        at: &mut Cursor,
        request: RawRequest,
        parts: &[&[u8]],
    ) -> Result<(), RdmaError> {
        let segments = 1 + parts.iter().map(|part| part.len() / SEGMENT_SIZE).sum::<usize>();
        RdmaError::check_count("segments in a request", segments as u64, self.most_segments as u64)?;
        let blocks = writer::blocks(segments) as u32;
        if !self.has_room(at, blocks) {
            return Err(self.refusal(Lack::Room));
        }
        let mut writer = Writer::new(&self.ring, at.head);
        parts.iter().for_each(|part| writer.bytes(part));
        let mut control = ControlSegment::ZERO;
        control.set_opcode(request.opcode).set_opmod(request.modifier).set_imm(request.immediate);
        control.set_fence(request.fence).set_signalled(request.signalled);
        at.last = writer.finish(&mut control, self.named);
        let kind = if request.signalled { Kind::Keeping } else { Kind::SilentlyKeeping };
        let record = self.record(at, request.id, kind, blocks);
        record.closes = matches!(request.ticket, Some((_, true)));
        (record.keeps, record.ticket) = (request.keeps, request.ticket.map(|(ticket, _)| ticket));
        record.next_fence = request.next_fence;
        self.fence.get_or_insert(Fence::NONE);
        Ok(())
    }

    /// The same for a UMR that sets `context`, as far as `change` says, and lists `pages`. Each I/O of a storage protocol
    /// has two, so this writes whole blocks. `keep` gives what it keeps, and whether its success closes the ticket's key.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn push_key(
        &mut self,
        at: &mut Cursor,
        request: KeyRequest,
        (key, change, context, pages): KeyParts<'_>,
        keep: impl FnOnce() -> Kept,
    ) -> Result<(), RdmaError> {
        let blocks = 2 + pages.len();
        let segments = blocks * writer::BLOCK_SEGMENTS;
        RdmaError::check_count("segments in a request", segments as u64, self.most_segments as u64)?;
        if !self.has_room(at, blocks as u32) {
            return Err(self.refusal(Lack::Room));
        }
        let mut writer = Writer::new(&self.ring, at.head);
        writer.bytes(change.as_bytes());
        writer.block(zerocopy::transmute!(*context));
        pages.iter().for_each(|&block| writer.block(block));
        let mut control = ControlSegment::ZERO;
        control.set_opcode(SendOpcode::UMR).set_imm(key);
        at.last =
            writer.finish(control.set_fence(request.fence).set_signalled(request.signalled), self.named);
        self.fence.get_or_insert(Fence::NONE);
        let kind = if request.signalled { Kind::Keeping } else { Kind::SilentlyKeeping };
        let record = self.record(at, request.id, kind, blocks as u32);
        record.next_fence = KeyRequest::NEXT_FENCE;
        (record.keeps, record.ticket, record.closes) = keep();
        Ok(())
    }

    #[inline(always)]
    fn has_room(&mut self, at: &Cursor, blocks: u32) -> bool {
        let end = at.head.wrapping_add(blocks);
        at.limit.wrapping_sub(end) as i32 >= 0 || {
            core::hint::cold_path();
            self.make_room(end)
        }
    }

    /// Whether the blocks before `end` are free after all, and have their room in a shared CQ.
    #[inline(always)]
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
            if self.most_silent != u32::MAX {
                self.most_silent = if left < room.whole / 2 { 0 } else { self.blocks() as u32 / 2 - 1 };
            }
        }
        true
    }

    #[cold]
    fn failure(&self) -> Option<QueueError> {
        self.records.end().common().failure.try_lock().and_then(|failure| *failure)
    }

    /// Inlined, so that the compiler sees that a refusal is no success, and need not test for one again.
    #[inline(always)]
    fn refusal(&self, lack: Lack) -> RdmaError {
        match lack {
            Lack::Room => self.failure().map_or(RdmaError::Full, RdmaError::Queue),
            Lack::Atomics => RdmaError::NoAtomics,
            Lack::Queue => RdmaError::BadAddress("an SRQ's number has 24 bits"),
            Lack::Mtu(count) => {
                RdmaError::TooLarge { what: "bytes in a datagram", count, most: self.longest_datagram.into() }
            }
        }
    }

    /// For a request whose room has been checked.
    #[inline(always)]
    fn record(&mut self, at: &mut Cursor, id: u64, kind: Kind, blocks: u32) -> &mut Record {
        let position = at.head;
        let mut continues = |later: u32| {
            // SAFETY: `has_room` found these blocks free.
            unsafe { self.records.vacant_at(position.wrapping_add(later)) }.kind = Kind::Continuation;
        };
        // The compiler would unroll a plain loop, at a cost to the requests of two blocks.
        match blocks {
            0 | 1 => {}
            2 => continues(1),
            _ => (1..blocks).for_each(continues),
        }
        // SAFETY: as above.
        let record = unsafe { self.records.vacant_at(position) };
        (record.id, record.after, record.blocks, record.kind) = (id, at.after, blocks as u8, kind);
        at.head = position.wrapping_add(blocks);
        at.after = match kind {
            Kind::Silent => at.after,
            Kind::SilentlySending => at.after | BUFFER_BETWEEN,
            Kind::SilentlyKeeping => at.after | KEPT_BETWEEN,
            _ => (at.head as u16).into(),
        };
        record
    }

    /// A cursor for a run of requests, which has kept only its `head` and `after`. They have moved on.
    pub(crate) fn resume(&mut self, head: u32, after: u32) -> Cursor {
        let mut last = head.wrapping_sub(1);
        // SAFETY: the run has written the records from the ring's head to its own.
        while last != self.head() && unsafe { self.records.vacant_at(last) }.kind == Kind::Continuation {
            last = last.wrapping_sub(1);
        }
        Cursor { head, limit: head, after, last: self.control(last) }
    }

    /// The control segment of a request that has been written.
    fn control(&self, position: u32) -> ControlSegment {
        zerocopy::transmute!(self.ring.slot::<Block>(position).bytes::<0, SEGMENT_SIZE>())
    }

    /// Changes the flags of a request that the card has not been told of.
    fn amend(&self, position: u32, change: impl FnOnce(&mut ControlSegment) -> &mut ControlSegment) {
        let control = *change(&mut self.control(position));
        self.ring.slot::<Block>(position).write_bytes::<0, SEGMENT_SIZE>(zerocopy::transmute!(control));
    }

    /// What the request at the head must wait for.
    #[inline(always)]
    pub(super) fn owed_fence(&self) -> Fence {
        self.fence.unwrap_or(Fence::NONE)
    }

    /// For a caller who has fenced the requests itself, and so spares [`commit`](Self::commit) the walk.
    #[inline(always)]
    pub(super) fn owe_fence(&mut self, fence: Option<Fence>) {
        self.fence = fence;
    }

    /// Fences the last request, which has no fence yet.
    #[inline(always)]
    pub(super) fn fence_last(&self, at: &Cursor, fence: Fence) {
        self.amend(at.last.index().into(), |control| control.set_fence(fence));
    }

    /// Fences the requests up to `head` that must wait for the one before them. Done as they are committed, it costs
    /// other requests nothing, and a forgotten batch leaves no position behind at which no request starts.
    #[cold]
    fn apply_fences(&mut self, head: u32) {
        let (mut position, mut owed) = (self.head(), self.fence.unwrap_or(Fence::NONE));
        while head.wrapping_sub(position) as i32 > 0 {
            self.amend(position, |control| control.set_fence(both_fences(control.fence(), owed)));
            // SAFETY: the run has written the records from the ring's head to its own.
            let record = unsafe { self.records.vacant_at(position) };
            let is_raw = matches!(record.kind, Kind::Keeping | Kind::SilentlyKeeping);
            owed = if is_raw { record.next_fence } else { Fence::NONE };
            position = position.wrapping_add(record.blocks.max(1).into());
        }
        self.fence = Some(owed).filter(|&owed| owed != Fence::NONE);
    }

    /// Takes on the requests before `at`.
    ///
    /// Only a completion frees blocks and returns buffers, so a ring that filled with silent requests would stay
    /// full. Before it can, this asks for one. The caller never sees it.
    #[inline(always)]
    pub(crate) fn commit(&mut self, at: Cursor) {
        self.after = at.after;
        let silent = u32::from((at.head as u16).wrapping_sub(at.after as u16));
        if !at.last.signalled() && silent | at.after & BUFFER_BETWEEN > self.most_silent {
            self.amend(at.last.index().into(), |control| control.set_signalled(true));
            self.after = (at.head as u16).into();
        }
        if self.fence.is_some() {
            self.apply_fences(at.head);
        }
        // SAFETY: the cursor has moved only over blocks that `has_room` found free.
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
        (self.after, self.fence) = (0, None);
        self.records.restart(&mut sent.records, |_| Record::default());
    }

    /// Takes requests, now that the card does.
    pub(crate) fn open(&mut self) {
        let [named, _]: [u64; 2] =
            zerocopy::transmute!(*{ ControlSegment::ZERO }.set_queue_number(self.number));
        self.named = named;
        let end = self.records.end();
        end.common().failure.try_lock().into_iter().for_each(|mut failure| *failure = None);
        end.set_capacity(end.len());
    }
}
