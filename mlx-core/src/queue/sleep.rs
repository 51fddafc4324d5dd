//! Sleeping in a future until a queue has work.

use core::future::poll_fn;
use core::task::Poll;

use super::EventQueue;
use crate::QueueError;
use crate::interrupt::Interrupt;
use crate::operation::poll_again;

impl EventQueue {
    /// Sleeps until `interrupt` is woken, without losing a wake-up. `arm` arms each queue that should end the
    /// sleep, and says whether any has work already, in which case other tasks only get a turn.
    ///
    /// It takes this queue's events, and may end for no reason: serve your queues, and sleep again. Dropping it
    /// loses nothing. Firmware's failure raises no interrupt, so wake every second or two for
    /// [`Device::poll`](crate::Device::poll).
    pub async fn sleep<E: From<QueueError>>(
        &mut self,
        interrupt: &Interrupt,
        arm: impl FnOnce() -> Result<bool, E>,
    ) -> Result<(), E> {
        let sleeper = interrupt.listen();
        while self.poll().is_some() {}
        if arm()? | self.arm()? {
            let mut turn = Poll::Pending;
            poll_fn(|context| poll_again(core::mem::replace(&mut turn, Poll::Ready(())), context)).await;
        } else {
            poll_fn(|context| sleeper.poll(context)).await;
        }
        Ok(())
    }
}
