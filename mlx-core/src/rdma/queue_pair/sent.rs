//! The requests that the card has, as whoever polls their completions sees them.

use core::sync::atomic::AtomicU32;

use mlx_regs::completion::{CompletionEntry, CompletionOpcode};

use super::ticket::Ticket;
use crate::QueueError;
use crate::dma::handover::{End, Taker};
use crate::dma::try_lock::TryLock;
use crate::dma::{Ring, Use};
use crate::hal::Hal;
use crate::rdma::memory::domain::AtomicOrder;
use crate::rdma::{Buffer, Completion, Failure, Outcome};

/// What a request's completion must do.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Kind {
    /// It is reported only if it fails.
    Silent,
    /// It has only its id to report, and a buffer that the card has read, if any.
    Signalled,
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
    #[inline(always)]
    pub(super) fn is_silent(self) -> bool {
        matches!(self, Self::Silent | Self::SilentlyKeeping)
    }
}

/// In [`Record::after`]: a silent request since then keeps something.
pub(super) const KEPT_BETWEEN: u32 = 1 << 16;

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
    pub(super) buffer: Option<Buffer>,
    /// Were a key or a queue destroyed, its number could go to another before the card gets to the request.
    pub(super) keeps: Option<Use>,
    pub(super) ticket: Option<Ticket>,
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

pub(crate) struct Sent(pub(super) Taker<Record, Common>);

impl Sent {
    /// Whether an entry is for a send ring.
    #[inline(always)]
    pub(crate) fn is_for(entry: &CompletionEntry) -> bool {
        matches!(entry.opcode(), CompletionOpcode::SENT | CompletionOpcode::SEND_ERROR)
    }

    /// The blocks ever retired, which wraps.
    #[inline(always)]
    pub(crate) fn tail(&self) -> u32 {
        self.0.tail()
    }

    /// The room in a shared CQ that the requests not yet retired have taken.
    pub(crate) fn room_taken(&self) -> u32 {
        self.0.end().common().paid.load(core::sync::atomic::Ordering::Relaxed).wrapping_sub(self.tail())
    }

    pub(crate) fn stop(&self, reason: QueueError) {
        stop(self.0.end(), reason);
    }

    /// Retires a request that has succeeded and needs nothing done, and the silent ones before it.
    #[inline(always)]
    pub(crate) fn complete_plain(&mut self, counter: u16) -> Option<Completion> {
        let tail = self.tail() as u16;
        let ahead = u32::from(counter.wrapping_sub(tail));
        let record = self.0.get(ahead).filter(|it| it.kind == Kind::Signalled && it.after == tail.into())?;
        let (id, blocks, buffer) = (record.id, record.blocks, record.buffer.take());
        self.0.release(ahead + u32::from(blocks));
        Some(Completion::new(id, Ok(Outcome::Done), buffer))
    }

    /// Retires the request that `entry` completes, and the silent ones before it. If it cannot be true, nothing
    /// changes.
    pub(crate) fn complete(
        &mut self,
        hal: &impl Hal,
        entry: &CompletionEntry,
    ) -> Result<Option<Completion>, QueueError> {
        let failure = (entry.opcode() == CompletionOpcode::SEND_ERROR).then(|| Failure::of(entry, false));
        self.retire(hal, entry.wqe_counter(), failure)
    }

    /// Retires the oldest request as flushed, if there is one.
    pub(super) fn flush(&mut self, hal: &impl Hal) -> Option<Completion> {
        self.retire(hal, self.tail() as u16, Some(Failure::flushed(false))).ok()?
    }

    fn retire(
        &mut self,
        hal: &impl Hal,
        counter: u16,
        failure: Option<Failure>,
    ) -> Result<Option<Completion>, QueueError> {
        let corrupt = QueueError::Corrupt { field: "request counter", value: counter.into() };
        let ahead = u32::from(counter.wrapping_sub(self.tail() as u16));
        let &mut Record { kind, after, .. } = self.0.get(ahead).ok_or(corrupt)?;
        if kind == Kind::Continuation || (after as u16).wrapping_sub(self.tail() as u16) as i16 > 0 {
            return Err(corrupt);
        }
        let outcome = match (failure, kind) {
            (Some(failure @ Failure { syndrome, vendor_syndrome, .. }), _) => {
                self.stop(QueueError::Failed { syndrome, vendor_syndrome, request: counter });
                Err(failure)
            }
            (None, Kind::Atomic) => Ok(Outcome::Fetched(self.fetched(counter).ok_or(corrupt)?)),
            (None, _) => Ok(Outcome::Done),
        };
        for block in if after & KEPT_BETWEEN == 0 { ahead } else { 0 }..=ahead {
            let keeps = |record: &&mut Record| matches!(record.kind, Kind::Keeping | Kind::SilentlyKeeping);
            let Some(record) = self.0.get(block).filter(keeps) else { continue };
            if let Some(ticket) = record.ticket.take().filter(|_| record.closes && outcome.is_ok()) {
                ticket.note_closed();
            }
            record.keeps = None;
        }
        let record = self.0.get(ahead).ok_or(corrupt)?;
        let mut buffer = record.buffer.take().filter(|_| matches!(kind, Kind::Signalled | Kind::Filling));
        if let (Kind::Filling, Some(buffer)) = (kind, &mut buffer) {
            buffer.invalidate(hal);
        }
        let (id, blocks) = (record.id, record.blocks);
        self.0.release(ahead + u32::from(blocks));
        Ok((!kind.is_silent() || outcome.is_err()).then(|| Completion::new(id, outcome, buffer)))
    }

    fn fetched(&self, counter: u16) -> Option<u64> {
        let Common { ring, atomics, .. } = self.0.end().common();
        let bytes = ring.tail_word(self.0.end().index(counter.into()))?;
        Some(match (*atomics)? {
            AtomicOrder::BigEndian => u64::from_be_bytes(bytes),
            AtomicOrder::Host => u64::from_ne_bytes(bytes),
        })
    }
}
