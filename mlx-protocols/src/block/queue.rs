//! The I/Os of a disk, from their submission until their buffers are safe to hand back.

use core::time::Duration;

use heapless::{Deque, Vec};
use mlx_core::hal::Hal;
use mlx_core::rdma::{Access, Buffer, Completion, Outcome, RdmaError, Refused, RemoteRegion};

use super::{Action, Answer, Command, DiskConfig, Done, Geometry, Io, Protocol};
use crate::link::OWN_ID;
use crate::{Error, Link, Loan, Node};

/// Before a command that the target has put off is sent again.
const REST: Duration = Duration::from_millis(100);
const WRONG_KEY: Error = Error::Protocol("it invalidated the key of another command");
const NO_DATA: RemoteRegion = RemoteRegion { address: 0, length: 0, key: 0 };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Free,
    Waiting,
    Resting,
    Sent,
    /// It was answered after the disk had changed, and is to be sent again.
    Void,
    /// It has been answered, and its key is being closed.
    Closing,
    Finished,
}

/// What follows an answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Next {
    Finish,
    Rest,
    Resend,
}

/// Where a durable write stands on a disk without FUA.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Main,
    Flush,
    /// The cache may have been lost since the write, so its flush proves nothing.
    VoidFlush,
}

#[derive(Debug)]
struct Slot {
    phase: Phase,
    next: Next,
    step: Step,
    action: Action,
    is_lent: bool,
    /// The slot's index, and above it a count of its commands, so that a late or repeated answer fits none.
    tag: u16,
    blocks: u32,
    block: u64,
    id: u64,
    /// How many cached writes had been answered when it was sent.
    covers: u64,
    buffer: Option<Buffer>,
    error: Option<Error>,
    /// When upkeep first saw the I/O, and first saw it in its phase. The datapath reads no clock.
    submitted: Option<Duration>,
    since: Option<Duration>,
    loan: Loan,
}

impl Slot {
    #[inline(always)]
    fn enter(&mut self, phase: Phase) {
        (self.phase, self.since) = (phase, None);
    }
}

/// Which of the writes that ended in the disk's cache are known to have left it.
#[derive(Debug, Default)]
struct Cache {
    written: u64,
    flushed: u64,
    may_be_lost: bool,
}

#[derive(Debug)]
pub(super) struct Queue<const DEPTH: usize> {
    slots: [Slot; DEPTH],
    free: Vec<u8, DEPTH>,
    waiting: Deque<u8, DEPTH>,
    finished: Deque<u8, DEPTH>,
    /// How many more commands the target takes. It is 0 without a connection.
    room: usize,
    /// The target has told of a change, and so the link has failed, though it still carries answers.
    has_changed: bool,
    cache: Cache,
    pub(super) geometry: Geometry,
}

impl<const DEPTH: usize> Queue<DEPTH> {
    pub(super) fn new() -> Self {
        const { assert!(DEPTH >= 1 && DEPTH <= 128, "a disk's depth is from 1 to 128") };
        let slot = |index: usize| Slot {
            phase: Phase::Free,
            next: Next::Finish,
            step: Step::Main,
            action: Action::Flush,
            is_lent: false,
            tag: index as u16,
            blocks: 0,
            block: 0,
            id: 0,
            covers: 0,
            buffer: None,
            error: None,
            submitted: None,
            since: None,
            loan: Loan::new(),
        };
        Self {
            slots: core::array::from_fn(slot),
            free: (0..DEPTH as u8).rev().collect(),
            waiting: Deque::new(),
            finished: Deque::new(),
            room: 0,
            has_changed: false,
            cache: Cache::default(),
            geometry: Geometry {
                block_size: 512,
                blocks: 0,
                most_bytes: 0,
                depth: 0,
                read_only: true,
                write_cache: false,
                fua: false,
                identity: 0,
            },
        }
    }

    /// The I/Os that have not been taken.
    #[inline]
    pub(super) fn len(&self) -> usize {
        DEPTH - self.free.len()
    }

    pub(super) fn has_finished(&self) -> bool {
        !self.finished.is_empty()
    }

    pub(super) fn is_quiet(&self) -> bool {
        self.len() == self.finished.len()
    }

    pub(super) fn has_unanswered_write(&self) -> bool {
        let is_write = |slot: &Slot| matches!(slot.action, Action::Write | Action::DurableWrite);
        self.slots.iter().any(|slot| slot.phase == Phase::Sent && is_write(slot))
    }

    /// Whether to keep a failed link for the answers to writes, which would otherwise be left astray.
    pub(super) fn awaits_writes(&self) -> bool {
        self.has_changed && self.has_unanswered_write()
    }

    /// The blocks of `io`, if the disk can do it.
    #[inline(always)]
    pub(super) fn check(&self, io: &Io) -> Result<u32, Error> {
        let Geometry { block_size, blocks, most_bytes, read_only, .. } = self.geometry;
        let bytes = io.buffer.as_ref().map_or(0, |buffer| buffer.len() as u32);
        let count = bytes >> block_size.trailing_zeros();
        if self.free.is_empty() {
            Err(RdmaError::Full.into())
        } else if io.action == Action::Flush {
            Ok(0)
        } else if bytes == 0 || bytes & (block_size - 1) != 0 {
            Err(Error::Invalid("an I/O is one or more whole blocks"))
        } else if bytes > most_bytes {
            Err(Error::Invalid("the I/O is longer than the disk takes"))
        } else if io.block.checked_add(count.into()).is_none_or(|end| end > blocks) {
            Err(Error::Invalid("the I/O goes beyond the end of the disk"))
        } else if read_only && io.action != Action::Read {
            Err(Error::Invalid("the disk is read-only"))
        } else {
            Ok(count)
        }
    }

    /// Sends or queues an I/O that has passed the [`check`](Self::check), and returns its slot.
    #[inline(always)]
    pub(super) fn add<H: Hal>(
        &mut self,
        io: Io,
        blocks: u32,
        link: &mut Link<H>,
        protocol: &mut impl Protocol<H>,
    ) -> u8 {
        let index = self.free.pop().unwrap_or(u8::MAX);
        let is_next = self.waiting.is_empty() && self.may_send(link, protocol);
        if let Some(slot) = self.slots.get_mut(usize::from(index)) {
            (slot.action, slot.block, slot.blocks, slot.id) = (io.action, io.block, blocks, io.id);
            slot.buffer = io.buffer;
            (slot.step, slot.submitted, slot.phase) = (Step::Main, None, Phase::Waiting);
            if is_next {
                self.send_one(index, link, protocol);
            } else {
                let _ = self.waiting.push_back(index);
            }
        }
        index
    }

    #[inline(always)]
    pub(super) fn take_finished(&mut self) -> Option<Done> {
        let index = self.finished.pop_front()?;
        self.release(index)
    }

    /// Takes that slot's I/O if it has finished, and leaves the others.
    pub(super) fn take(&mut self, index: u8) -> Option<Done> {
        self.slots.get(usize::from(index)).filter(|slot| slot.phase == Phase::Finished)?;
        self.finished.retain(|&other| other != index);
        self.release(index)
    }

    #[inline(always)]
    fn release(&mut self, index: u8) -> Option<Done> {
        let slot = self.slots.get_mut(usize::from(index))?;
        slot.phase = Phase::Free;
        let _ = self.free.push(index);
        Some(Done { id: slot.id, result: slot.error.take().map_or(Ok(()), Err), buffer: slot.buffer.take() })
    }

    #[inline(always)]
    fn may_send<H: Hal>(&self, link: &Link<H>, protocol: &impl Protocol<H>) -> bool {
        self.room != 0 && !link.has_failed() && protocol.may_send()
    }

    /// Sends what waits, as far as the target has room.
    #[inline(always)]
    pub(super) fn send<H: Hal>(&mut self, link: &mut Link<H>, protocol: &mut impl Protocol<H>) {
        while !self.waiting.is_empty()
            && self.may_send(link, protocol)
            && let Some(index) = self.waiting.pop_front()
        {
            self.send_one(index, link, protocol);
        }
    }

    /// A failure leaves it as if it had been sent, to be sent again with the others.
    #[inline(never)]
    fn send_one<H: Hal>(&mut self, index: u8, link: &mut Link<H>, protocol: &mut impl Protocol<H>) {
        let Some(slot) = self.slots.get_mut(usize::from(index)) else { return };
        slot.enter(Phase::Sent);
        (slot.tag, slot.covers) = (slot.tag.wrapping_add(0x100), self.cache.written);
        self.room -= 1;
        if slot.action == Action::Flush || slot.step == Step::Flush {
            return send_flush(slot.tag, link, protocol);
        }
        let (tag, block, blocks) = (slot.tag, slot.block, slot.blocks);
        let (action, access) = match slot.action {
            Action::Read => (Action::Read, Access::REMOTE_WRITE),
            Action::DurableWrite if self.geometry.fua => (Action::DurableWrite, Access::REMOTE_READ),
            _ => (Action::Write, Access::REMOTE_READ),
        };
        let (Ok(pair), Ok(key)) = (link.pair(), slot.loan.key()) else { return link.fail(Error::Restarted) };
        let Some(buffer) = slot.buffer.take() else { return link.fail(Error::Restarted) };
        (slot.is_lent, slot.step) = (true, Step::Main);
        let message = &mut [0; 128];
        let encode = |data| {
            // The closure gives its borrow away.
            let message = message;
            let length = protocol.encode(&Command { tag, action, block, blocks, data }, message);
            message.get(..length).unwrap_or_default()
        };
        if let Err(Refused { error, returned }) = pair.lend_and_send(OWN_ID, key, (buffer, access), encode) {
            (slot.is_lent, slot.buffer) = (returned.is_none(), returned);
            if error != RdmaError::WrongDomain {
                return link.fail(error);
            }
            self.room += 1;
            self.fail(index, error.into());
        }
    }

    /// Deals with one completion of the link.
    #[inline(always)]
    pub(super) fn complete<H: Hal>(
        &mut self,
        completion: Completion,
        link: &mut Link<H>,
        protocol: &mut impl Protocol<H>,
    ) {
        let handled = match (completion.outcome, completion.buffer) {
            (outcome, buffer) if link.has_failed() => {
                self.has_changed &= outcome.is_ok();
                // Nothing is believed of a peer that has broken the protocol.
                if let (true, Ok(Outcome::Received(_)), Some(message)) = (self.has_changed, outcome, buffer) {
                    self.overhear(&message, link, protocol);
                }
                Ok(())
            }
            (Ok(Outcome::Received(message)), Some(buffer)) => {
                let answer = protocol.decode(&buffer, link);
                link.repost(buffer);
                answer.and_then(|answer| self.answer(answer, message.invalidated, link))
            }
            (Ok(Outcome::Done), _) => {
                self.note_closed(completion.id);
                Ok(())
            }
            _ => Err(Error::Protocol("it wrote with an immediate")),
        };
        if let Err(error) = handled {
            link.fail(error);
        }
        self.send(link, protocol);
    }

    #[inline(always)]
    fn answer<H: Hal>(
        &mut self,
        answer: Answer,
        closed: Option<u32>,
        link: &mut Link<H>,
    ) -> Result<(), Error> {
        match answer {
            Answer::Done { tag, result: Ok(()) } => self.settle(tag, closed, None, link),
            other => self.answer_otherwise(other, closed, link),
        }
    }

    #[cold]
    fn answer_otherwise<H: Hal>(
        &mut self,
        answer: Answer,
        closed: Option<u32>,
        link: &mut Link<H>,
    ) -> Result<(), Error> {
        let (tag, failure) = match answer {
            Answer::Done { tag, result } => (tag, result.err().map(|error| (error, Next::Finish))),
            Answer::Again { tag, error } => (tag, Some((error, Next::Rest))),
            Answer::Changed { tag, error } => {
                self.void(tag);
                self.has_changed = true;
                return Err(error);
            }
            Answer::Nothing => return closed.map_or(Ok(()), |_| Err(WRONG_KEY)),
        };
        self.settle(tag, closed, failure, link)
    }

    /// After a change an answer says only that its command is over: the disk may have another cache or medium.
    #[cold]
    fn overhear<H: Hal>(&mut self, message: &[u8], link: &mut Link<H>, protocol: &mut impl Protocol<H>) {
        match protocol.decode(message, link) {
            Ok(Answer::Done { tag, .. } | Answer::Again { tag, .. } | Answer::Changed { tag, .. }) => {
                self.void(tag);
            }
            Ok(Answer::Nothing) => {}
            Err(_) => self.has_changed = false,
        }
    }

    fn void(&mut self, tag: u64) {
        if let Some(slot) = self.sent(tag) {
            slot.enter(Phase::Void);
        }
    }

    #[inline(always)]
    fn sent(&mut self, tag: u64) -> Option<&mut Slot> {
        let slot = self.slots.get_mut(usize::from(tag as u8));
        slot.filter(|slot| slot.phase == Phase::Sent && u64::from(slot.tag) == tag)
    }

    /// The command with that tag is over, by a message that has `closed` a key.
    #[inline(always)]
    fn settle<H: Hal>(
        &mut self,
        tag: u64,
        closed: Option<u32>,
        failure: Option<(Error, Next)>,
        link: &mut Link<H>,
    ) -> Result<(), Error> {
        let index = tag as u8;
        let slot = self.sent(tag).ok_or(Error::Protocol("it answered a command that is not under way"))?;
        if closed.is_some() && !(slot.is_lent && closed == Some(slot.loan.key()?.remote().key)) {
            return Err(WRONG_KEY);
        }
        slot.enter(Phase::Closing);
        if let Some((error, next)) = failure {
            (slot.error, slot.next) = (Some(error), next);
            // A target may report only once that it could not write its cache back.
            if next == Next::Finish && matches!(slot.action, Action::Flush | Action::DurableWrite) {
                self.doubt_cache();
            }
        } else {
            (slot.error, slot.next) = (None, Next::Finish);
            if slot.action != Action::Read {
                self.note_stored(index);
            }
        }
        self.room += 1;
        match self.slots.get_mut(usize::from(index)) {
            Some(slot) if slot.is_lent => link.pair()?.recall(index.into(), slot.loan.key()?)?,
            _ => self.proceed(index),
        }
        Ok(())
    }

    /// A write or a flush has succeeded.
    fn note_stored(&mut self, index: u8) {
        let Geometry { write_cache, fua, .. } = self.geometry;
        let Some(slot) = self.slots.get_mut(usize::from(index)) else { return };
        match (slot.action, slot.step) {
            (Action::Write, _) => self.cache.written += u64::from(write_cache),
            (Action::DurableWrite, Step::Main) if write_cache && !fua => {
                (slot.step, slot.next) = (Step::Flush, Next::Resend);
            }
            (Action::DurableWrite, Step::VoidFlush) => slot.next = Next::Resend,
            (Action::Flush, _) => {
                self.cache.flushed = self.cache.flushed.max(slot.covers);
                if self.cache.may_be_lost {
                    slot.error = Some(Error::Unflushed);
                    // Every flush that is under way stands for the same writes.
                    let is_open =
                        |slot: &Slot| matches!(slot.phase, Phase::Waiting | Phase::Resting | Phase::Sent);
                    self.cache.may_be_lost =
                        self.slots.iter().any(|it| it.action == Action::Flush && is_open(it));
                }
            }
            _ => {}
        }
    }

    #[cold]
    fn doubt_cache(&mut self) {
        self.cache.may_be_lost |= self.cache.written != self.cache.flushed;
        self.cache.flushed = self.cache.written;
        for slot in self.slots.iter_mut().filter(|slot| slot.step == Step::Flush) {
            slot.step = Step::VoidFlush;
        }
    }

    #[inline(always)]
    fn note_closed(&mut self, id: u64) {
        let slot = usize::try_from(id).ok().and_then(|index| self.slots.get_mut(index));
        if let Some(slot) = slot.filter(|slot| slot.phase == Phase::Closing)
            && let Some(buffer) = slot.loan.key().ok().and_then(|key| key.take())
        {
            (slot.buffer, slot.is_lent) = (Some(buffer), false);
            self.proceed(id as u8);
        }
    }

    /// Goes on with an I/O whose buffer the peer no longer reaches.
    #[inline(always)]
    fn proceed(&mut self, index: u8) {
        let Some(slot) = self.slots.get_mut(usize::from(index)) else { return };
        let (phase, queue) = match slot.next {
            Next::Finish => (Phase::Finished, &mut self.finished),
            Next::Resend => (Phase::Waiting, &mut self.waiting),
            Next::Rest => return slot.enter(Phase::Resting),
        };
        slot.phase = phase;
        let _ = queue.push_back(index);
    }

    #[cold]
    fn fail(&mut self, index: u8, error: Error) {
        self.waiting.retain(|&other| other != index);
        if let Some(slot) = self.slots.get_mut(usize::from(index)) {
            (slot.error, slot.next) = (Some(error), Next::Finish);
        }
        self.proceed(index);
    }

    /// Fails what has not finished. A key that cannot be closed goes, and takes its buffer with it.
    pub(super) fn fail_all(&mut self, error: Error) {
        for index in 0..DEPTH as u8 {
            let slot = self.slots.get_mut(usize::from(index));
            if let Some(slot) = slot.filter(|slot| !matches!(slot.phase, Phase::Free | Phase::Finished)) {
                if core::mem::take(&mut slot.is_lent) {
                    slot.loan = Loan::new();
                }
                self.fail(index, error);
            }
        }
    }

    /// Notes that the connection is lost.
    pub(super) fn stop(&mut self) {
        self.room = 0;
        self.doubt_cache();
    }

    /// Takes every buffer back from a closed link, and queues what was not answered. Returns whether it has them all.
    pub(super) async fn reclaim<H: Hal>(&mut self, node: &mut Node<'_, H>) -> bool {
        let mut has_all = true;
        for index in 0..DEPTH as u8 {
            let slot = self.slots.get_mut(usize::from(index));
            let Some(slot) =
                slot.filter(|slot| matches!(slot.phase, Phase::Sent | Phase::Void | Phase::Closing))
            else {
                continue;
            };
            if slot.is_lent {
                slot.buffer = slot.loan.reclaim(node).await;
                if slot.buffer.is_none() && slot.loan.key().is_ok() {
                    has_all = false;
                    continue;
                }
                slot.is_lent = false;
            }
            if slot.buffer.is_none() && slot.action != Action::Flush {
                // An earlier call was dropped while it had the key.
                (slot.error, slot.next) = (Some(Error::Disconnected), Next::Finish);
            } else if slot.phase != Phase::Closing {
                slot.next = Next::Resend;
            }
            self.proceed(index);
        }
        has_all
    }

    /// Goes on after a login.
    pub(super) async fn start<H: Hal>(
        &mut self,
        node: &mut Node<'_, H>,
        link: &Link<H>,
        geometry: Geometry,
    ) -> Result<(), Error> {
        for slot in &mut self.slots {
            slot.loan.prepare(node, link).await?;
        }
        (self.geometry, self.room, self.has_changed) = (geometry, geometry.depth, false);
        // The target may take less than it did.
        for index in 0..DEPTH as u8 {
            let is_too_long = |slot: &Slot| {
                matches!(slot.phase, Phase::Waiting | Phase::Resting)
                    && u64::from(slot.blocks) * u64::from(geometry.block_size) > geometry.most_bytes.into()
            };
            if self.slots.get(usize::from(index)).is_some_and(is_too_long) {
                self.fail(index, Error::Changed);
            }
        }
        Ok(())
    }

    /// Wakes what has rested, and gives up what has waited too long. `trouble` is why there is no connection.
    ///
    /// It fails if the target has left a command unanswered for too long.
    pub(super) fn watch(
        &mut self,
        now: Duration,
        config: &DiskConfig,
        trouble: Option<Error>,
    ) -> Result<(), Error> {
        let mut outcome = Ok(());
        for index in 0..DEPTH as u8 {
            let slot = self.slots.get_mut(usize::from(index));
            let Some(slot) = slot.filter(|slot| !matches!(slot.phase, Phase::Free | Phase::Finished)) else {
                continue;
            };
            let age = |time: &mut Option<Duration>| now.saturating_sub(*time.get_or_insert(now));
            let (in_all, in_phase) = (age(&mut slot.submitted), age(&mut slot.since));
            match slot.phase {
                Phase::Sent | Phase::Closing if in_phase > config.timeout => {
                    outcome = Err(Error::TimedOut("the answer to a command"));
                }
                Phase::Waiting | Phase::Resting if in_all > config.patience => {
                    let error =
                        trouble.or(slot.error).unwrap_or(Error::TimedOut("the target to take a command"));
                    self.fail(index, error);
                }
                Phase::Resting if in_phase >= REST => {
                    slot.next = Next::Resend;
                    self.proceed(index);
                }
                _ => {}
            }
        }
        outcome
    }
}

#[inline(never)]
fn send_flush<H: Hal>(tag: u16, link: &mut Link<H>, protocol: &mut impl Protocol<H>) {
    let (command, mut message) =
        (Command { tag, action: Action::Flush, block: 0, blocks: 0, data: NO_DATA }, [0; 128]);
    let length = protocol.encode(&command, &mut message);
    if let Err(error) = link.send(message.get(..length).unwrap_or_default()) {
        link.fail(error);
    }
}
