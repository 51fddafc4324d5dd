//! Starting a receive queue afresh.

use mlx_regs::doorbell::record;
use mlx_regs::work_request::DataSegment;

use super::{ReceiveQueue, Receiver};
use crate::device::{Control, Kind};
use crate::dma::Shared;
use crate::ethernet::restart::{Restart, restart};
use crate::ethernet::work_queue::Direction;
use crate::hal::Hal;
use crate::queue::{Completions, Function};
use crate::{CompletionQueue, Device, Error, QueueError};

impl<H: Hal> ReceiveQueue<H> {
    /// Makes the queue work again, after an error or after [`Device::recover`], and fills its ring. What is
    /// steered to it stays so, and no other queue is touched.
    ///
    /// Frames that were not yet received are lost. If this fails or is dropped, the queue refuses work until
    /// a call succeeds.
    pub async fn recover(&mut self, device: &mut Device<H>) -> Result<(), Error> {
        let mut burst = self.pool().burst(1)?;
        restart(device, &*self.hal, &mut self.state, None).await?;
        Ok(self.refill(&mut burst)?)
    }

    /// [`recover`](Self::recover), for a member of `completions`. The other members lose nothing.
    pub async fn recover_shared(
        &mut self,
        device: &mut Device<H>,
        completions: &mut CompletionQueue<H>,
    ) -> Result<(), Error> {
        let mut burst = self.pool().burst(1)?;
        restart(device, &*self.hal, &mut self.state, Some(&mut completions.hub)).await?;
        Ok(self.refill(&mut burst)?)
    }
}

impl Receiver {
    /// # Safety
    ///
    /// The card will read the ring from its start, and holds none of its buffers.
    unsafe fn empty(&mut self) {
        let ring = &mut self.ring;
        (ring.posted, ring.completed) = (0, 0);
        ring.striding.iter_mut().for_each(|striding| striding.used = 0);
        ring.memory.record::<{ record::RECEIVE_POSTED }>().release(0);
        // SAFETY: the caller's promise.
        unsafe { self.loans.rewind() }
    }
}

impl Restart for Receiver {
    const DIRECTION: Direction = Direction::Receive;
    const KIND: &'static Kind = &super::create::RECEIVE_QUEUE;

    fn parts(&mut self) -> (&mut Completions, &mut Shared<Function>, &mut Option<QueueError>) {
        (&mut self.ring.completions, &mut self.ring.function, &mut self.ring.failure)
    }

    unsafe fn renumber(&mut self, _: u32, control: &Control) {
        /// Where `lkey` is in a segment.
        const KEY: usize = 4;
        let (ring, common) = (&mut self.ring, control.common);
        ring.clock = control.clock_reader();
        for request in ring.memory.run::<DataSegment>(0).chunks(ring.stride()) {
            for (index, segment) in request.iter().enumerate().skip(ring.striding.is_some().into()) {
                let key = if index < ring.buffers_per_frame { common.memory_key } else { common.end_of_list };
                segment.write_bytes::<KEY, 4>(key.to_be_bytes());
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.empty() }
    }

    unsafe fn rewind(&mut self, discarded: usize) {
        let ring = &mut self.ring;
        if ring.more_inputs.is_none() {
            // SAFETY: the caller's promise.
            return unsafe { self.empty() };
        }
        // A shared ring has no reset state: it keeps its count, and the buffers that no input has used.
        let used = discarded.min(ring.posted.wrapping_sub(ring.completed) as usize);
        ring.completed = ring.completed.wrapping_add(used as u32);
        // SAFETY: each completion used up the oldest request.
        unsafe { self.loans.recall(used) }
    }
}
