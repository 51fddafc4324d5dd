//! Requests that open and close keys, between a queue pair's others.

use mlx_regs::transport::Fence;

use crate::hal::Hal;
use crate::rdma::queue_pair::send::KeyRequest;
use crate::rdma::queue_pair::untyped::UntypedBatch;
use crate::rdma::{
    Access, Batch, Buffer, Extent, FastRegion, LoanKey, MemoryWindow, QueuePair, RdmaError, Ready, Refused,
    Reliable, RemoteRegion, Request, Span,
};

#[derive(Debug)]
pub(super) enum Change<'a> {
    Open(&'a mut FastRegion, &'a [Extent<'a>], Access),
    Close(&'a FastRegion),
    Lend(&'a mut LoanKey, Buffer, Access),
    Recall(&'a mut LoanKey),
    Bind(&'a mut MemoryWindow, Span, Access),
    Unbind(&'a MemoryWindow),
}

/// A registration or an invalidation, of a [`FastRegion`], a [`LoanKey`] or a [`MemoryWindow`], for
/// [`QueuePair::change_key`] or [`Batch::change_key`].
#[derive(Debug)]
#[must_use]
#[doc(alias = "REG_MR", alias = "LOCAL_INV")]
pub struct KeyChange<'a> {
    change: Change<'a>,
    id: u64,
    signalled: bool,
    fenced: bool,
}

impl<'a> KeyChange<'a> {
    pub(super) fn new(change: Change<'a>) -> Self {
        Self { change, id: 0, signalled: true, fenced: false }
    }

    /// The number that its completion carries. The default is 0.
    #[inline]
    pub fn id(mut self, id: u64) -> Self {
        self.id = id;
        self
    }

    /// With `false`, it has a completion only if it fails; a later one's success implies its own.
    #[inline]
    pub fn signalled(mut self, signalled: bool) -> Self {
        self.signalled = signalled;
        self
    }

    /// Holds it back until earlier reads and atomic operations have completed, such as one into the key's memory.
    #[inline]
    pub fn fenced(mut self) -> Self {
        self.fenced = true;
        self
    }

    fn post<H: Hal>(self, batch: &mut UntypedBatch<'_, H>) -> Result<(), Refused<Option<Buffer>, RdmaError>> {
        let Self { change, id, signalled, fenced } = self;
        let fence = if fenced { Fence::READS } else { Fence::NONE };
        let request = KeyRequest { id, signalled, fence };
        let posted = match change {
            Change::Open(region, extents, access) => {
                region.check_kept(extents).and_then(|()| region.post_open(batch, request, extents, access))
            }
            Change::Close(region) => region.post_close(batch, request),
            Change::Lend(key, buffer, access) => return key.post_lend(batch, request, buffer, access),
            Change::Recall(key) => key.post_recall(batch, request),
            Change::Bind(window, span, access) => window.post_bind(batch, request.into(), span, access),
            Change::Unbind(window) => window.post_unbind(batch, request.into()),
        };
        posted.map_err(|error| Refused { error, returned: None })
    }
}

impl<H: Hal> Batch<'_, H, Reliable> {
    /// Adds a registration or an invalidation. Later requests can use the new key at once, or send it to the peer.
    pub fn change_key(&mut self, change: KeyChange<'_>) -> Result<(), Refused<Option<Buffer>, RdmaError>> {
        change.post(&mut self.0)
    }
}

impl<H: Hal> QueuePair<H, Reliable, Ready> {
    /// Hands a registration or an invalidation to the card. A refusal gives its buffer back.
    pub fn change_key(&mut self, change: KeyChange<'_>) -> Result<(), Refused<Option<Buffer>, RdmaError>> {
        match self.batch() {
            Ok(mut batch) => batch.change_key(change),
            Err(error) => {
                let returned =
                    if let Change::Lend(_, buffer, _) = change.change { Some(buffer) } else { None };
                Err(Refused { error: error.into(), returned })
            }
        }
    }

    /// Posts [`LoanKey::lend`], and an inline send of what `message` makes of the buffer's name. Both have that id, and
    /// neither is signalled. It does what a batch of the two does, in fewer instructions.
    ///
    /// A refusal of the send alone gives no buffer back, since the key has it.
    #[inline]
    pub fn lend_and_send<'m>(
        &mut self,
        id: u64,
        key: &mut LoanKey,
        (buffer, access): (Buffer, Access),
        message: impl FnOnce(RemoteRegion) -> &'m [u8],
    ) -> Result<(), Refused<Option<Buffer>, RdmaError>> {
        let mut batch = match self.batch() {
            Ok(batch) => batch,
            Err(error) => return Err(Refused { error: error.into(), returned: Some(buffer) }),
        };
        let request = KeyRequest { id, signalled: false, fence: batch.0.owed_fence() };
        key.post_lend(&mut batch.0, request, buffer, access)?;
        batch.post(Request::send(message(key.remote())).id(id).signalled(false))?;
        batch.0.fence_last(KeyRequest::NEXT_FENCE);
        batch.0.end_fenced(None);
        Ok(())
    }

    /// Posts [`LoanKey::recall`], signalled.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn recall(&mut self, id: u64, key: &mut LoanKey) -> Result<(), RdmaError> {
        let mut batch = self.batch()?.0;
        let request = KeyRequest { id, signalled: true, fence: batch.owed_fence() };
        key.post_recall(&mut batch, request)?;
        batch.end_fenced(Some(KeyRequest::NEXT_FENCE));
        Ok(())
    }

    /// Posts [`FastRegion::open`], signalled.
    pub fn register(
        &mut self,
        id: u64,
        region: &mut FastRegion,
        extents: &[Extent<'_>],
        access: Access,
    ) -> Result<(), RdmaError> {
        self.change_key(region.open(extents, access).id(id)).map_err(|refused| refused.error)
    }

    /// Posts [`FastRegion::close`], signalled.
    pub fn invalidate(&mut self, id: u64, region: &FastRegion) -> Result<(), RdmaError> {
        self.change_key(region.close().id(id)).map_err(|refused| refused.error)
    }
}
