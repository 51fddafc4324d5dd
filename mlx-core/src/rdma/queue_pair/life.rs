//! How others learn that a queue pair's handle, which may be on another thread, has ended.

use core::sync::atomic::{AtomicU32, Ordering};

use crate::dma::inbox::Inbox;
use crate::dma::{Platform, Shared};
use crate::{Error, MemoryNeeds};

const DROPPED: u32 = 1 << 31;
/// The card has let go of it too. Below this bit, the resets are counted.
const DESTROYED: u32 = 1 << 30;

/// The numbers of the queue pairs that the device should look at again.
#[derive(Clone)]
pub(crate) struct Departures(pub(super) Shared<Inbox<u32>>);

impl Departures {
    pub(crate) const MEMORY: MemoryNeeds = MemoryNeeds::private(Shared::<Inbox<u32>>::BYTES, 2);

    pub(crate) fn note(&self, number: u32) {
        self.0.leave(number);
        self.0.note_end();
    }

    pub(crate) fn note_any(&self) {
        self.0.miss();
        self.0.note_end();
    }
}

/// A part of the handle itself, since the state behind a lease lasts until the card has let go of it.
pub(crate) struct Life {
    state: Shared<AtomicU32>,
    /// Who is told of its end, and by which number.
    pub(super) tells: Option<(Departures, u32)>,
}

impl Life {
    pub(crate) const MEMORY: MemoryNeeds = MemoryNeeds::private(Shared::<AtomicU32>::BYTES, 1);

    pub(crate) fn new(platform: &Platform) -> Result<Self, Error> {
        Ok(Self { state: Shared::new(platform, AtomicU32::new(0))?, tells: None })
    }

    pub(crate) fn note_reset(&mut self) {
        self.state.store((self.state.load(Ordering::Relaxed) + 1) % DESTROYED, Ordering::Release);
        self.state.note_end();
    }

    pub(crate) fn watch(&self) -> Watch {
        Watch { life: self.state.clone(), resets: self.state.load(Ordering::Relaxed) }
    }
}

impl Drop for Life {
    fn drop(&mut self) {
        self.state.fetch_or(DROPPED, Ordering::Release);
        self.state.note_end();
        self.tells.iter().for_each(|(departures, number)| departures.note(*number));
    }
}

#[derive(Clone)]
pub(crate) struct Watch {
    life: Shared<AtomicU32>,
    #[cfg_attr(not(feature = "infiniband"), expect(dead_code))]
    resets: u32,
}

impl Watch {
    #[inline]
    pub(crate) fn is_dropped(&self) -> bool {
        self.life.load(Ordering::Acquire) & DROPPED != 0
    }

    pub(super) fn note_destroyed(&self) {
        self.life.fetch_or(DROPPED | DESTROYED, Ordering::Release);
    }

    pub(super) fn is_destroyed(&self) -> bool {
        self.life.load(Ordering::Acquire) & DESTROYED != 0
    }

    pub(super) fn platform(&self) -> &Platform {
        self.life.platform()
    }

    /// Whether the handle has been reset or dropped since this was made.
    #[cfg(feature = "infiniband")]
    pub(crate) fn has_ended(&self) -> bool {
        self.life.load(Ordering::Acquire) != self.resets
    }

    #[cfg(feature = "infiniband")]
    pub(crate) fn is_of_same(&self, other: &Self) -> bool {
        self.life.is(&other.life)
    }
}
