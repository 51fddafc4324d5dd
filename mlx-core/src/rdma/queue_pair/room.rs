//! The entries of a shared CQ, given out so that it cannot overflow.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Release};

pub(crate) struct Room {
    free: AtomicU32,
    pub(crate) whole: u32,
}

impl Room {
    pub(crate) const fn new(entries: u32) -> Self {
        Self { free: AtomicU32::new(entries), whole: entries }
    }

    /// Returns how many are left, or if it fails, how many there are.
    #[inline(always)]
    pub(crate) fn take(&self, entries: u32) -> Result<u32, u32> {
        self.free.fetch_update(AcqRel, Acquire, |free| free.checked_sub(entries)).map(|free| free - entries)
    }

    /// The card must know already that they have been read.
    #[inline]
    pub(crate) fn give_back(&self, entries: u32) {
        if entries != 0 {
            self.free.fetch_add(entries, Release);
        }
    }
}
