//! Three ways to wait for one control operation.

use core::pin::{Pin, pin};
use core::task::{Context, Poll, Waker};

use embedded_hal::delay::DelayNs;

/// Runs a control operation without an async runtime.
///
/// Whatever needs the card's firmware is a [`Future`] that never blocks and needs no heap. Await it,
/// [`wait`](Self::wait) for it, or [`step`](Self::step) it between other work. Each one ends in bounded
/// time. Dropping one half-way is safe: the device destroys what it had created, though a setting that
/// takes several commands may be left half changed until it is set again.
///
/// Firmware is polled, so an awaited operation asks to be polled again at once. Other tasks still run.
pub trait Operation: Future {
    /// Blocks until the operation ends.
    fn wait(self, delay: &mut (impl DelayNs + ?Sized)) -> Self::Output
    where
        Self: Sized,
    {
        let mut operation = pin!(self);
        let mut pause_us = 20;
        loop {
            if let Poll::Ready(output) = operation.as_mut().step() {
                return output;
            }
            pause_us = pause(delay, pause_us);
        }
    }

    /// Does what can be done without waiting. Pin the operation first, with [`pin!`], and do not step
    /// it again once it is ready.
    fn step(self: Pin<&mut Self>) -> Poll<Self::Output> {
        self.poll(&mut Context::from_waker(Waker::noop()))
    }
}

impl<F: Future> Operation for F {}

/// Returns the length of the next pause. Most commands take about 100 µs, while a start-up can take minutes.
#[inline(never)]
fn pause(delay: &mut (impl DelayNs + ?Sized), microseconds: u32) -> u32 {
    const LONGEST: u32 = 2_000;
    delay.delay_ns(microseconds * 1000);
    LONGEST.min(microseconds + microseconds / 16 + 1)
}

/// Passes on the result of a step, asking for another poll if there is none yet.
pub(crate) fn poll_again<T>(step: Poll<T>, context: &Context<'_>) -> Poll<T> {
    if step.is_pending() {
        context.waker().wake_by_ref();
    }
    step
}

/// Lets other tasks run, and asks to go on at once.
#[cfg(feature = "rdma")]
pub(crate) fn take_turns() -> impl Future<Output = ()> {
    let mut turn = Poll::Pending;
    core::future::poll_fn(move |context| poll_again(core::mem::replace(&mut turn, Poll::Ready(())), context))
}
