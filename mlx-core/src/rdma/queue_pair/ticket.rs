//! How the owner of a key learns what has become of the requests that change it.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU32};

use crate::dma::{Platform, Shared, Use};
use crate::{Error, MemoryNeeds};

struct State {
    /// The requests that a card may yet carry out.
    pending: AtomicU32,
    closed: AtomicBool,
    /// Kept for as long as any ticket, which spares each request a use of its own.
    _key: Option<Use>,
}

pub(crate) struct Tickets(Shared<State>);

/// Goes with a request, until that is retired or its ring is gone.
pub(crate) struct Ticket(Shared<State>);

impl Tickets {
    pub(crate) const MEMORY: MemoryNeeds = MemoryNeeds::private(Shared::<State>::BYTES, 1);

    pub(crate) fn new(platform: &Platform, key: Option<Use>) -> Result<Self, Error> {
        Shared::new(platform, State { pending: 0.into(), closed: false.into(), _key: key }).map(Self)
    }

    #[inline]
    pub(crate) fn platform(&self) -> &Platform {
        self.0.platform()
    }

    #[inline]
    pub(crate) fn issue(&self) -> Ticket {
        self.0.pending.fetch_add(1, Relaxed);
        Ticket(self.0.clone())
    }

    #[inline]
    pub(crate) fn any_pending(&self) -> bool {
        self.0.pending.load(Acquire) != 0
    }

    /// Whether the card has closed the key since this last said so, and has no request for it left.
    #[inline]
    pub(crate) fn take_closed(&mut self) -> bool {
        let closed = !self.any_pending() && self.0.closed.load(Relaxed);
        if closed {
            self.0.closed.store(false, Relaxed);
        }
        closed
    }
}

impl Ticket {
    pub(crate) fn note_closed(self) {
        self.0.closed.store(true, Relaxed);
    }
}

impl Drop for Ticket {
    #[inline]
    fn drop(&mut self) {
        self.0.pending.fetch_sub(1, Release);
    }
}
