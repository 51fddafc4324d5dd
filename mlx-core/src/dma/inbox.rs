//! Word of what has ended, from any thread, so that its keeper need not look through all that it has.

use core::sync::atomic::{AtomicBool, Ordering, fence};

use super::try_lock::TryLock;
use super::{Platform, PrivateSlice};
use crate::MemoryNeeds;

/// Leaving a note never waits or allocates, so it may be missed. The keeper then looks through everything.
/// There is room for a fixed share of its things, so that such a pass costs little for each note.
pub(crate) struct Inbox<T> {
    notes: TryLock<(Option<PrivateSlice<T>>, usize)>,
    missed: AtomicBool,
    closed: AtomicBool,
}

pub(crate) enum Mail<T> {
    None,
    Note(T),
    /// Anything may have ended.
    Missed,
}

impl<T: Copy + Default> Inbox<T> {
    /// There is room for a note about one thing in this many.
    const SHARE: usize = 32;
    /// So few things are quickly looked through.
    const FEW: usize = 4 * Self::SHARE;

    /// Its share for that many things. It doubles, and has both copies while it does.
    pub(crate) const fn memory(things: usize) -> MemoryNeeds {
        MemoryNeeds::private(things.saturating_mul((3 * size_of::<T>()).div_ceil(Self::SHARE) + 2), 0)
    }

    pub(crate) const fn new() -> Self {
        Self {
            notes: TryLock::new((None, 0)),
            missed: AtomicBool::new(false),
            closed: AtomicBool::new(false),
        }
    }

    /// Grows for that many things, if there is memory. Without it the keeper is only slower.
    pub(crate) fn make_room(&self, platform: &Platform, things: usize) {
        let Some(mut guard) = self.notes.try_lock().filter(|_| things >= Self::FEW) else { return };
        if guard.0.as_ref().is_none_or(|notes| notes.len() < things / Self::SHARE)
            && let Ok(larger) = PrivateSlice::filled(platform, 2 * things / Self::SHARE, T::default())
        {
            self.missed.fetch_or(guard.1 != 0, Ordering::Release);
            *guard = (Some(larger), 0);
        }
    }

    pub(crate) fn leave(&self, note: T) {
        let left = self.notes.try_lock().and_then(|mut guard| {
            let (notes, count) = &mut *guard;
            *notes.as_mut()?.get_mut(*count)? = note;
            *count += 1;
            Some(())
        });
        if left.is_none() {
            self.miss();
        }
        self.free_if_closed();
    }

    pub(crate) fn miss(&self) {
        self.missed.store(true, Ordering::Release);
    }

    pub(crate) fn take(&self) -> Mail<T> {
        let Some(mut guard) = self.notes.try_lock() else { return Mail::Missed };
        let (notes, count) = &mut *guard;
        if self.missed.swap(false, Ordering::Acquire) {
            *count = 0;
            return Mail::Missed;
        }
        let Some(last) = count.checked_sub(1) else { return Mail::None };
        *count = last;
        notes.as_ref().and_then(|notes| notes.get(last)).map_or(Mail::Missed, |&note| Mail::Note(note))
    }

    /// Frees its room, which keeps the platform alive.
    pub(crate) fn close(&self) {
        self.closed.store(true, Ordering::Relaxed);
        self.free_if_closed();
    }

    fn free_if_closed(&self) {
        // Either the closer finds the lock free, or its holder sees the flag afterwards.
        fence(Ordering::SeqCst);
        if self.closed.load(Ordering::Relaxed) {
            drop(self.notes.try_lock().and_then(|mut guard| guard.0.take()));
        }
    }
}
