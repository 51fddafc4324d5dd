//! Waking tasks from an interrupt handler, on any executor.

use core::sync::atomic::{AtomicU8, AtomicU32, Ordering};
use core::task::{Context, Poll, Waker};

use atomic_waker::AtomicWaker;

/// Joins an interrupt handler to the tasks that sleep until it has run.
///
/// Eight tasks can [sleep](crate::EventQueue::sleep) on one. Further ones miss nothing, but keep being polled.
#[derive(Debug, Default)]
pub struct Interrupt {
    /// Counts the calls of `wake`, and wraps.
    wakes: AtomicU32,
    /// A bit for each of `sleepers` that is in use.
    taken: AtomicU8,
    sleepers: [AtomicWaker; u8::BITS as usize],
    /// For a network stack, which polls without a future that could hold a place.
    stack: AtomicWaker,
}

impl Interrupt {
    /// For a `static`.
    pub const fn new() -> Self {
        Self {
            wakes: AtomicU32::new(0),
            taken: AtomicU8::new(0),
            sleepers: [const { AtomicWaker::new() }; _],
            stack: AtomicWaker::new(),
        }
    }

    /// Call this when the event queue's vector fires, and when vector 0 does. It takes no lock, and a call
    /// for no reason, as on a timer, does no harm.
    pub fn wake(&self) {
        self.wakes.fetch_add(1, Ordering::AcqRel);
        self.sleepers.iter().chain([&self.stack]).for_each(AtomicWaker::wake);
    }

    #[cfg_attr(not(feature = "embassy"), expect(dead_code))]
    pub(crate) fn register_stack(&self, waker: &Waker) {
        self.stack.register(waker);
    }

    /// Starts to listen. Every later [`wake`](Self::wake) counts.
    pub(crate) fn listen(&self) -> Sleeper<'_> {
        let take = |taken: u8| taken.checked_add(1).map(|next| taken | next);
        let place =
            self.taken.fetch_update(Ordering::Acquire, Ordering::Relaxed, take).map(u8::trailing_ones);
        Sleeper { interrupt: self, place: place.ok(), seen: self.wakes.load(Ordering::Acquire) }
    }
}

/// One task's place on an [`Interrupt`].
pub(crate) struct Sleeper<'a> {
    interrupt: &'a Interrupt,
    place: Option<u32>,
    seen: u32,
}

impl Sleeper<'_> {
    fn waker(&self) -> Option<&AtomicWaker> {
        self.interrupt.sleepers.get(self.place? as usize)
    }

    pub(crate) fn poll(&self, context: &Context<'_>) -> Poll<()> {
        match self.waker() {
            Some(place) => place.register(context.waker()),
            None => context.waker().wake_by_ref(),
        }
        if self.interrupt.wakes.load(Ordering::Acquire) == self.seen {
            Poll::Pending
        } else {
            Poll::Ready(())
        }
    }
}

impl Drop for Sleeper<'_> {
    fn drop(&mut self) {
        drop(self.waker().and_then(AtomicWaker::take));
        self.interrupt.taken.fetch_and(!self.place.map_or(0, |place| 1 << place), Ordering::Release);
    }
}
