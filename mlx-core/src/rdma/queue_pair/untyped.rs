//! A queue pair's state, and posting to it.

use mlx_regs::doorbell::{offset, record};
use mlx_regs::transport::Fence;
use mlx_regs::work_request::BLOCK_SIZE;
use zerocopy::IntoBytes;

use super::conduct::Enablers;
use super::config::Settings;
use super::extended::Placeholder;
use super::hub::Seat;
use super::life::Life;
use super::receive::Receives;
use super::reporting::Own;
use super::send::{Cursor, Kept, KeyParts, KeyRequest, RawRequest, Sends};
use super::writer::Block;
use crate::dma::{Lease, Platform, Use};
use crate::hal::Hal;
use crate::queue::{Condition, DoorbellPage};
use crate::rdma::address::Source;
use crate::rdma::memory::domain::InDomain;
use crate::rdma::{Buffer, Endpoint, RdmaError, Refused, Request, Sink};
use crate::{QueueError, QueueId};

/// One half of a BlueFlame register.
pub(crate) const BLUE_FLAME_BYTES: usize = 256;

/// A queue pair whose service and state are known only at run time. What they do not allow, the card fails.
pub(crate) struct UntypedQueuePair<H: Hal> {
    pub(crate) pair: Lease<Pair>,
    pub(crate) life: Life,
    pub(crate) hal: Platform<H>,
}

pub(crate) struct Pair {
    pub(crate) sends: Sends,
    pub(crate) receives: Receiving,
    /// Unless its requests complete on a shared CQ.
    pub(crate) own: Option<Own>,
    pub(super) seats: [Option<Seat>; 2],
    pub(super) _shared_completions: [Option<Use>; 2],
    /// The CQs of its two rings.
    pub(crate) send_completions: QueueId,
    pub(crate) receive_completions: QueueId,
    pub(crate) doorbells: DoorbellPage,
    pub(super) ringing: Ringing,
    pub(crate) domain: InDomain,
    pub(crate) source: Source,
    pub(crate) settings: Settings,
    /// With XRC, its domain and the queues that it names.
    pub(super) extended: Option<Placeholder>,
    pub(super) enablers: Option<Enablers>,
    pub(crate) endpoint: Endpoint,
    pub(crate) _address: Use,
}

/// How the card learns of requests.
#[derive(Clone, Copy)]
pub(super) enum Ringing {
    Plain,
    /// The page is this queue pair's alone, and the next doorbell goes there in its BlueFlame register.
    BlueFlame(usize),
    ByConductor,
}

pub(crate) enum Receiving {
    Own(Receives),
    Shared { number: u32, _keeps_alive: Use },
}

impl<H: Hal> UntypedQueuePair<H> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn receive(
        &mut self,
        id: u64,
        sink: Sink<'_>,
    ) -> Result<(), Refused<Option<Buffer>, RdmaError>> {
        let pair = &mut *self.pair;
        let error = match (pair.domain.function.check_open(), &mut pair.receives) {
            (Ok(()), Receiving::Own(receives)) => {
                let posted = receives.push(&*self.hal, id, sink)?;
                pair.sends.ring.announce::<{ record::RECEIVE_POSTED }>(&*self.hal, posted);
                return Ok(());
            }
            (Ok(()), Receiving::Shared { .. }) => RdmaError::ReceivesAreShared,
            (Err(error), _) => error.into(),
        };
        Err(Refused { error, returned: sink.0.into_buffer() })
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn post<S>(
        &mut self,
        request: Request<'_, S>,
    ) -> Result<(), Refused<Option<Buffer>, RdmaError>> {
        request.by_layout(
            #[inline(always)]
            |request| {
                let (pair, hal) = (&mut *self.pair, &*self.hal);
                if let Err(error) = pair.domain.function.check_open() {
                    return Err(Refused { error: error.into(), returned: request.data.into_buffer() });
                }
                let mut cursor = pair.sends.cursor();
                pair.sends.push(hal, &mut cursor, request)?;
                pair.ring(hal, cursor, true);
                Ok(())
            },
        )
    }

    #[inline(always)]
    pub(crate) fn batch(&mut self) -> Result<UntypedBatch<'_, H>, QueueError> {
        let (pair, hal) = (&mut *self.pair, &*self.hal);
        pair.domain.function.check_open()?;
        Ok(UntypedBatch { cursor: pair.sends.cursor(), pair, hal })
    }
}

/// Requests that the card is told of together, when this is dropped.
pub(crate) struct UntypedBatch<'a, H: Hal> {
    pub(crate) pair: &'a mut Pair,
    pub(crate) hal: &'a H,
    cursor: Cursor,
}

impl<H: Hal> UntypedBatch<'_, H> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn post<S>(
        &mut self,
        request: Request<'_, S>,
    ) -> Result<(), Refused<Option<Buffer>, RdmaError>> {
        request.by_layout(
            #[inline(always)]
            |request| self.pair.sends.push(self.hal, &mut self.cursor, request),
        )
    }

    /// Adds a request whose segments after the control segment are `parts`, each of whole segments.
    pub(crate) fn post_raw(&mut self, request: RawRequest, parts: &[&[u8]]) -> Result<(), RdmaError> {
        self.pair.sends.push_raw(&mut self.cursor, request, parts)
    }

    /// Adds a change of a key.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn post_key(
        &mut self,
        request: KeyRequest,
        parts: KeyParts<'_>,
        keep: impl FnOnce() -> Kept,
    ) -> Result<(), RdmaError> {
        self.pair.sends.push_key(&mut self.cursor, request, parts, keep)
    }

    /// What the batch's first request must wait for.
    #[inline(always)]
    pub(crate) fn owed_fence(&self) -> Fence {
        self.pair.sends.owed_fence()
    }

    /// Fences the last request, which has no fence yet.
    #[inline(always)]
    pub(crate) fn fence_last(&mut self, fence: Fence) {
        self.pair.sends.fence_last(&self.cursor, fence);
    }

    /// Ends a batch of one or more requests that have their fences already. The request after them must wait for `next`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn end_fenced(self, next: Option<Fence>) {
        if self.pair.domain.function.condition() == Condition::Open {
            let mut batch = core::mem::ManuallyDrop::new(self);
            let (hal, cursor) = (batch.hal, batch.cursor);
            let alone = cursor.last.index() == batch.pair.sends.head() as u16;
            batch.pair.sends.owe_fence(None);
            batch.pair.ring(hal, cursor, alone);
            batch.pair.sends.owe_fence(next);
        }
    }
}

impl<H: Hal> Drop for UntypedBatch<'_, H> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn drop(&mut self) {
        self.pair.end_batch(self.hal, self.cursor.head, self.cursor.after);
    }
}

impl Pair {
    /// It takes plain values, so that the batch can stay in registers.
    #[inline(never)]
    fn end_batch(&mut self, hal: &impl Hal, head: u32, after: u32) {
        let start = self.sends.head();
        if head == start {
            return;
        }
        let cursor = self.sends.resume(head, after);
        // The device may have been closed or reset meanwhile, and the doorbell be another queue pair's.
        if self.domain.function.condition() == Condition::Open {
            self.ring(hal, cursor, cursor.last.index() == start as u16);
        } else {
            self.sends.commit(cursor);
        }
    }

    /// Tells the card of the requests before `cursor`.
    #[inline(always)]
    pub(super) fn ring(&mut self, hal: &impl Hal, cursor: Cursor, alone: bool) {
        let last = cursor.last;
        self.sends.commit(cursor);
        let doorbell = last.as_bytes().first_chunk().map_or(0, |&bytes| u64::from_be_bytes(bytes));
        let announce = || self.sends.ring.announce::<{ record::SEND_POSTED }>(hal, cursor.head);
        let half = match self.ringing {
            Ringing::Plain => {
                announce();
                // SAFETY: the page is this function's, and the lease keeps all that the requests name.
                return unsafe { self.doorbells.ring64::<{ offset::SEND }>(hal, doorbell) };
            }
            Ringing::BlueFlame(half) => half,
            Ringing::ByConductor => return hal.write_barrier(),
        };
        announce();
        self.ringing = Ringing::BlueFlame(half ^ BLUE_FLAME_BYTES);
        let block = |index: u32| {
            self.sends.ring.slot::<Block>(u32::from(last.index()) + index).bytes::<0, BLOCK_SIZE>()
        };
        // SAFETY: as above; and the blocks are a copy of the request in the ring, and fit the half.
        unsafe {
            match last.segments() {
                2..=4 if alone => self.doorbells.push(hal, half, &[block(0)]),
                5..=16 if alone => {
                    let blocks = [0, 1, 2, 3].map(block);
                    let used = usize::from(last.segments().div_ceil(4));
                    self.doorbells.push(hal, half, blocks.get(..used).unwrap_or_default());
                }
                _ if half == 0 => self.doorbells.ring64::<{ offset::SEND }>(hal, doorbell),
                _ => self.doorbells.ring64::<{ offset::SEND + BLUE_FLAME_BYTES }>(hal, doorbell),
            }
        }
    }
}
