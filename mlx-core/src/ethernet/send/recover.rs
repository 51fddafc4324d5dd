//! Starting a send queue afresh.

use super::{SendQueue, Sender};
use crate::device::{Control, Kind};
use crate::dma::Shared;
use crate::ethernet::restart::{Restart, restart};
use crate::ethernet::work_queue::Direction;
use crate::hal::Hal;
use crate::queue::{Completions, Function};
use crate::{CompletionQueue, Device, Error, QueueError};

impl<H: Hal> SendQueue<H> {
    /// Makes the queue work again, after an error or after [`Device::recover`]. No other queue is touched.
    ///
    /// Frames that were not yet seen to be sent may or may not have been, and their buffers go back to the
    /// pool. If this fails or is dropped, the queue refuses work until a call succeeds.
    pub async fn recover(&mut self, device: &mut Device<H>) -> Result<(), Error> {
        restart(device, &*self.hal, &mut self.state, None).await
    }

    /// [`recover`](Self::recover), for a member of `completions`. The other members lose nothing.
    pub async fn recover_shared(
        &mut self,
        device: &mut Device<H>,
        completions: &mut CompletionQueue<H>,
    ) -> Result<(), Error> {
        restart(device, &*self.hal, &mut self.state, Some(&mut completions.hub)).await
    }
}

impl Restart for Sender {
    const DIRECTION: Direction = Direction::Send;
    const KIND: &'static Kind = &super::create::SEND_QUEUE;

    fn parts(&mut self) -> (&mut Completions, &mut Shared<Function>, &mut Option<QueueError>) {
        (&mut self.completions, &mut self.function, &mut self.failure)
    }

    fn rate(&self) -> Option<u16> {
        self.pace.as_ref().map(|pace| pace.1)
    }

    unsafe fn renumber(&mut self, number: u32, control: &Control) {
        self.ring.set_number(number);
        self.ring.key = control.common.memory_key;
        // SAFETY: a queue that the card has not started is in its reset state.
        unsafe { self.rewind(0) }
    }

    unsafe fn rewind(&mut self, _: usize) {
        self.ring.rewind();
        self.batches.popped = self.batches.pushed;
        // SAFETY: the caller's promise.
        unsafe { self.loans.recall(usize::MAX) }
    }
}
