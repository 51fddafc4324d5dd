//! Lending a buffer to a peer for one transfer, without a copy.

use core::fmt;

use super::domain::check_current;
use super::key_change::Change;
use crate::hal::Hal;
use crate::rdma::queue_pair::send::KeyRequest;
use crate::rdma::queue_pair::ticket::Tickets;
use crate::rdma::queue_pair::untyped::UntypedBatch;
use crate::rdma::{
    Access, Buffer, Domain, Extent, FastRegion, KeyChange, RdmaError, Refused, RemoteRegion, Span,
};
use crate::{Device, Error, MemoryNeeds};

/// A key that opens one [`Buffer`] at a time, to its exact length. It has the buffer from [`lend`](Self::lend)
/// until the card has confirmed a [`recall`](Self::recall), so no peer can reach a slice that the program holds.
///
/// Each loan has another key and new addresses. Dropping it frees its buffer once the card has destroyed the key.
///
/// ```
/// use mlx_core::rdma::{Access, Buffer, LoanKey, QueuePair, Reliable, Request};
/// use mlx_core::{Error, hal::Hal};
///
/// /// Asks the peer to fill `buffer`, with one doorbell and one completion.
/// fn ask(pair: &mut QueuePair<impl Hal, Reliable>, key: &mut LoanKey, buffer: Buffer) -> Result<(), Error> {
///     let mut batch = pair.batch()?;
///     batch.change_key(key.lend(buffer, Access::REMOTE_WRITE).signalled(false))?;
///     Ok(batch.post(Request::send(&key.remote().to_bytes()))?)
/// }
/// ```
pub struct LoanKey {
    region: FastRegion,
    tickets: Tickets,
    /// The queue pair that has its pending requests.
    queue_pair: u32,
}

impl LoanKey {
    /// The memory that one takes.
    pub const MEMORY: MemoryNeeds = FastRegion::memory(0).plus(Tickets::MEMORY);

    /// Opens `buffer`, of which it takes the present length, to whoever learns [`remote`](Self::remote).
    pub fn lend(&mut self, buffer: Buffer, access: Access) -> KeyChange<'_> {
        KeyChange::new(Change::Lend(self, buffer, access))
    }

    /// Closes the key, also if the peer's [`send_and_invalidate`](crate::rdma::Request::send_and_invalidate) has.
    /// Another queue pair than the lender can do so once the lender's requests for it have ended.
    pub fn recall(&mut self) -> KeyChange<'_> {
        KeyChange::new(Change::Recall(self))
    }

    /// The buffer, once a recall has succeeded and its completion or a later one has been polled, or after
    /// [`Device::recover`]. If the queue pair has failed, recall it again or use [`Device::revoke`].
    #[inline]
    pub fn take(&mut self) -> Option<Buffer> {
        if !(self.tickets.take_closed() || self.region.key.domain.is_forgotten()) {
            return None;
        }
        self.take_closed()
    }

    /// What a peer needs in order to reach the last buffer that was lent.
    #[inline]
    pub fn remote(&self) -> RemoteRegion {
        self.region.remote()
    }

    /// `length` bytes from `offset` of that buffer, for this side's own requests and gather lists.
    #[inline]
    pub fn span(&self, offset: u64, length: usize) -> Result<Span, RdmaError> {
        self.region.span(offset, length)
    }

    /// The card must no longer reach the buffer.
    #[inline]
    fn take_closed(&mut self) -> Option<Buffer> {
        let mut buffer = self.region.key.lent.take()?;
        buffer.invalidate(&**self.tickets.platform());
        Some(buffer)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn post_lend<H: Hal>(
        &mut self,
        batch: &mut UntypedBatch<'_, H>,
        request: KeyRequest,
        mut buffer: Buffer,
        access: Access,
    ) -> Result<(), Refused<Option<Buffer>, RdmaError>> {
        let refusal = match self.region.key.lent {
            Some(_) => Some(RdmaError::StillLent),
            None => (!buffer.is_of(self.tickets.platform())).then_some(RdmaError::WrongDomain),
        };
        if let Some(error) = refusal {
            return Err(Refused { error, returned: Some(buffer) });
        }
        buffer.clean(batch.hal);
        let extent = Extent { address: buffer.address(), length: buffer.len() as u64, owner: None };
        // First, since a panic would ring the doorbell, and free a buffer that was still here.
        self.region.key.lent = Some(buffer);
        self.queue_pair = batch.pair.sends.number;
        let posted = self
            .region
            .post_buffer(batch, request, extent, access, || (None, Some(self.tickets.issue()), false));
        posted.map_err(|error| Refused { error, returned: self.region.key.lent.take() })
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn post_recall<H: Hal>(
        &mut self,
        batch: &mut UntypedBatch<'_, H>,
        request: KeyRequest,
    ) -> Result<(), RdmaError> {
        if self.region.key.lent.is_none() {
            return Err(RdmaError::NotLent);
        }
        // On another ring it could overtake the registration.
        if self.tickets.any_pending() && self.queue_pair != batch.pair.sends.number {
            return Err(RdmaError::KeyInUse);
        }
        self.region.post_free(batch, request, || (None, Some(self.tickets.issue()), true))?;
        self.queue_pair = batch.pair.sends.number;
        Ok(())
    }
}

impl fmt::Debug for LoanKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoanKey")
            .field("remote", &self.remote())
            .field("buffer", &self.region.key.lent)
            .finish()
    }
}

impl<H: Hal> Device<H> {
    /// Creates a key that lends buffers to the peers of `domain`.
    pub async fn create_loan_key(&mut self, domain: &Domain) -> Result<LoanKey, Error> {
        let region = self.create_fast_region(domain, &[]).await?;
        let tickets = Tickets::new(&self.engine().platform, Some(region.key.another_use()))?;
        Ok(LoanKey { region, tickets, queue_pair: 0 })
    }

    /// Destroys a key by command, and returns its buffer. Reset or drop the queue pair that has requests for it first.
    pub async fn revoke(&mut self, mut key: LoanKey) -> Result<Option<Buffer>, Refused<LoanKey>> {
        let control = self.control().await;
        let revoking = async {
            if key.region.key.domain.is_forgotten() {
                return Ok(());
            }
            check_current(control, &key.region.key.domain.function)?;
            if key.tickets.any_pending() {
                return Err(RdmaError::KeyInUse.into());
            }
            // Whatever comes of the command, the number may soon be another key's.
            key.region.is_revoked = true;
            control.destroy(key.region.id).await
        };
        match revoking.await {
            Ok(()) => Ok(key.take_closed()),
            Err(error) => Err(Refused { error, returned: key }),
        }
    }
}
