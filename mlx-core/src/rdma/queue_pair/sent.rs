//! The requests that the card has, as whoever polls their completions sees them.

use core::sync::atomic::AtomicU32;

use mlx_regs::completion::CompletionOpcode;
use mlx_regs::transport::Fence;

use super::ticket::Ticket;
use crate::QueueError;
use crate::dma::handover::{End, Taker};
use crate::dma::try_lock::TryLock;
use crate::dma::{Ring, Use};
use crate::hal::Hal;
use crate::queue::Entry;
use crate::rdma::memory::domain::AtomicOrder;
use crate::rdma::{Buffer, Completion, Failure, Outcome};

/// What a request's completion must do.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Kind {
    /// It has only its id to report.
    Signalled,
    /// It has a buffer that the card reads.
    Sending,
    /// It is reported only if it fails.
    Silent,
    /// As `Sending`, but a later request's CQE stands for it.
    SilentlySending,
    /// It has a buffer that the card writes.
    Filling,
    Atomic,
    /// These two keep something until they are retired.
    Keeping,
    SilentlyKeeping,
    /// No request starts at this block.
    #[default]
    Continuation,
}

impl Kind {
    /// Whether it asks for a CQE.
    #[inline(always)]
    pub(super) fn is_signalled(self) -> bool {
        !matches!(self, Self::Silent | Self::SilentlySending | Self::SilentlyKeeping)
    }
}

/// In [`Record::after`]: a silent request since then keeps something, or has a buffer to return.
pub(super) const KEPT_BETWEEN: u32 = 1 << 16;
pub(super) const BUFFER_BETWEEN: u32 = 1 << 17;

/// One for each block of the ring. Only what its kind calls for counts, since a forgotten batch leaves things behind.
#[derive(Default)]
pub(super) struct Record {
    pub(super) id: u64,
    /// In 16 bits, the end of the last earlier request that the card reports, which it cannot pass over.
    pub(super) after: u32,
    pub(super) blocks: u8,
    pub(super) kind: Kind,
    /// Whether its success closes the ticket's key.
    pub(super) closes: bool,
    /// What the request after it must wait for.
    pub(super) next_fence: Fence,
    pub(super) buffer: Option<Buffer>,
    /// Were a key or a queue destroyed, its number could go to another before the card gets to the request.
    pub(super) keeps: Option<Use>,
    pub(super) ticket: Option<Ticket>,
}

impl Record {
    /// Lets go of what it keeps.
    #[inline(always)]
    fn release(&mut self, has_succeeded: bool) {
        if let Some(ticket) = self.ticket.take().filter(|_| self.closes && has_succeeded) {
            ticket.note_closed();
        }
        self.keeps = None;
    }
}

/// What the poster and the poller share beside the records.
pub(super) struct Common {
    /// Its tail has a word for each block, where the card puts what an atomic operation fetched.
    pub(super) ring: Ring,
    pub(super) atomics: Option<AtomicOrder>,
    pub(super) failure: TryLock<Option<QueueError>>,
    /// The position up to which room has been taken in a shared CQ.
    pub(super) paid: AtomicU32,
}

// SAFETY: only the ring is not `Sync`, and through this only its tail is read, which the card alone writes.
unsafe impl Sync for Common {}

/// Refuses requests from now on, with the first reason given.
#[cold]
pub(super) fn stop(end: &End<Record, Common>, reason: QueueError) {
    if let Some(mut failure) = end.common().failure.try_lock() {
        failure.get_or_insert(reason);
    }
    end.set_capacity(0);
}

pub(crate) struct Sent {
    pub(super) records: Taker<Record, Common>,
    /// The blocks of silent requests that are to be retired one by one, before the request that the next CQE names.
    pub(super) implied: u32,
    pub(super) stops_at_failure: bool,
}

impl Sent {
    /// The blocks ever retired, which wraps.
    #[inline(always)]
    pub(crate) fn tail(&self) -> u32 {
        self.records.tail()
    }

    /// The room in a shared CQ that the requests not yet retired have taken.
    pub(crate) fn room_taken(&self) -> u32 {
        self.records.end().common().paid.load(core::sync::atomic::Ordering::Relaxed).wrapping_sub(self.tail())
    }

    pub(crate) fn stop(&self, reason: QueueError) {
        stop(self.records.end(), reason);
    }

    /// Retires the next silent request, if a later one's CQE stands for it, and it has a buffer to return.
    #[inline(always)]
    pub(crate) fn complete_implied(&mut self) -> Option<Completion> {
        let implied = &mut self.implied;
        if *implied == 0 {
            return None;
        }
        self.records.take(0, |record| {
            (record.kind == Kind::SilentlySending).then(|| {
                *implied = implied.wrapping_sub(record.blocks.into());
                (record.blocks, Completion::new(record.id, Ok(Outcome::Done), record.buffer.take()))
            })
        })
    }

    /// Retires what `entry` completes, if that has succeeded and needs nothing done, and the silent ones before it.
    #[inline(always)]
    pub(crate) fn complete_plain(&mut self, entry: Entry<'_>) -> Option<Completion> {
        if entry.kind() != Entry::plain(CompletionOpcode::SENT) {
            return None;
        }
        let tail = self.tail() as u16;
        self.records.take(entry.counter().wrapping_sub(tail).into(), |record| {
            let buffer = match record.kind {
                _ if record.after != tail.into() => return None,
                Kind::Signalled => None,
                Kind::Sending => record.buffer.take(),
                _ => return None,
            };
            Some((record.blocks, Completion::new(record.id, Ok(Outcome::Done), buffer)))
        })
    }

    /// Retires a silent request without a buffer, and then does as [`complete_implied`](Self::complete_implied).
    #[inline(always)]
    pub(crate) fn complete_implied_after_silent(&mut self) -> Option<Completion> {
        if self.implied == 0 {
            return None;
        }
        let blocks =
            self.records.take(0, |it| (it.kind == Kind::Silent).then_some((it.blocks, it.blocks)))?;
        self.implied = self.implied.wrapping_sub(blocks.into());
        self.complete_implied()
    }

    /// As [`complete_plain`](Self::complete_plain), for a change of a key, and silent ones that return no buffer.
    /// Returns its id.
    #[inline(always)]
    pub(crate) fn complete_keeping(&mut self, entry: Entry<'_>) -> Option<u64> {
        let tail = self.tail() as u16;
        let mut ahead = u32::from(entry.counter().wrapping_sub(tail));
        let &mut Record { kind, after, .. } = self.records.get(ahead)?;
        let is_plain = entry.kind() == Entry::plain(CompletionOpcode::SENT) && kind == Kind::Keeping;
        if !is_plain || after & BUFFER_BETWEEN != 0 || (after as u16).wrapping_sub(tail) as i16 > 0 {
            return None;
        }
        loop {
            let (blocks, id) = self.records.take(0, |record| {
                if matches!(record.kind, Kind::Keeping | Kind::SilentlyKeeping) {
                    record.release(true);
                }
                Some((record.blocks, (record.blocks, record.id)))
            })?;
            if ahead == 0 {
                return Some(id);
            }
            ahead = ahead.saturating_sub(blocks.into());
        }
    }

    /// For the CQE of a silent request, which was asked for to free the ring. Retires that request if it is the oldest,
    /// and then the entry is done with. Otherwise does as [`complete_implied`](Self::complete_implied).
    #[inline(always)]
    pub(crate) fn complete_silent(&mut self, entry: Entry<'_>) -> Option<Option<Completion>> {
        let tail = self.tail() as u16;
        let ahead = u32::from(entry.counter().wrapping_sub(tail));
        let &mut Record { kind, after, .. } = self.records.get(ahead)?;
        let is_plain = entry.kind() == Entry::plain(CompletionOpcode::SENT) && kind == Kind::Silent;
        if !is_plain || (after as u16).wrapping_sub(tail) as i16 > 0 {
            return None;
        }
        self.implied = ahead;
        if ahead == 0 {
            self.records.take(0, |it| Some((it.blocks, None)))
        } else {
            self.complete_implied().map(Some)
        }
    }

    /// Retires the request that `entry` completes, and the silent ones before it; or only as far as one of those that
    /// has a buffer. Also returns whether the entry is done with. If it cannot be true, nothing changes.
    #[inline(never)]
    pub(crate) fn complete(
        &mut self,
        hal: &impl Hal,
        entry: Entry<'_>,
    ) -> Result<(Option<Completion>, bool), QueueError> {
        let (counter, failed) = (entry.counter(), entry.opcode() == CompletionOpcode::SEND_ERROR);
        let corrupt = QueueError::Corrupt { field: "request counter", value: counter.into() };
        let mut ahead = u32::from(counter.wrapping_sub(self.tail() as u16));
        let &mut Record { kind, after, .. } = self.records.get(ahead).ok_or(corrupt)?;
        if kind == Kind::Continuation || (after as u16).wrapping_sub(self.tail() as u16) as i16 > 0 {
            return Err(corrupt);
        }
        self.implied = 0;
        while ahead != 0 && after & (KEPT_BETWEEN | BUFFER_BETWEEN) != 0 {
            let (blocks, earlier) = self.retire(hal, 0, Ok(Outcome::Done), !failed).ok_or(corrupt)?;
            ahead = ahead.saturating_sub(blocks.into());
            if earlier.is_some() {
                self.implied = ahead;
                return Ok((earlier, false));
            }
        }
        let outcome = match kind {
            _ if failed => Err(Failure::of(&entry.whole(), false)),
            Kind::Atomic => Ok(Outcome::Fetched(self.fetched(counter).ok_or(corrupt)?)),
            _ => Ok(Outcome::Done),
        };
        if let Err(Failure { syndrome, vendor_syndrome, .. }) = outcome
            && self.stops_at_failure
        {
            self.stop(QueueError::Failed { syndrome, vendor_syndrome, request: counter });
        }
        Ok((self.retire(hal, ahead, outcome, !failed).ok_or(corrupt)?.1, true))
    }

    /// Retires the oldest request as flushed, if there is one.
    pub(super) fn flush(&mut self, hal: &impl Hal) -> Option<Completion> {
        self.implied = 0;
        self.retire(hal, 0, Err(Failure::flushed(false)), false)?.1
    }

    /// Hands back the records up to the end of that request. Returns its blocks, and what it has to report. A key
    /// counts as closed only on the word of a CQE that `has_succeeded`.
    #[inline]
    fn retire(
        &mut self,
        hal: &impl Hal,
        ahead: u32,
        outcome: Result<Outcome, Failure>,
        has_succeeded: bool,
    ) -> Option<(u8, Option<Completion>)> {
        self.records.take(ahead, |record| {
            let mut buffer = None;
            match record.kind {
                Kind::Sending | Kind::SilentlySending | Kind::Filling => buffer = record.buffer.take(),
                Kind::Keeping | Kind::SilentlyKeeping => record.release(has_succeeded),
                _ => {}
            }
            if let (Kind::Filling, Some(buffer)) = (record.kind, &mut buffer) {
                buffer.invalidate(hal);
            }
            let is_reported = record.kind.is_signalled() || buffer.is_some() || outcome.is_err();
            let completion = is_reported.then(|| Completion::new(record.id, outcome, buffer));
            Some((record.blocks, (record.blocks, completion)))
        })
    }

    fn fetched(&self, counter: u16) -> Option<u64> {
        let Common { ring, atomics, .. } = self.records.end().common();
        let bytes = ring.tail_word(self.records.end().index(counter.into()))?;
        Some(match (*atomics)? {
            AtomicOrder::BigEndian => u64::from_be_bytes(bytes),
            AtomicOrder::Host => u64::from_ne_bytes(bytes),
        })
    }
}
