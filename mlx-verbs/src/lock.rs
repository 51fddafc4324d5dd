//! Locks, among them one that C holds from one call to another.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

/// A panic has been reported as an error already, and the driver's books survive one.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A mutex for `ibv_wr_start` to `ibv_wr_complete`, and `ibv_start_poll` to `ibv_end_poll`. The thread that holds it
/// may make other calls on the same object meanwhile.
#[derive(Default)]
pub(crate) struct Section<T> {
    /// It is dropped before the mutex that it borrows.
    guard: UnsafeCell<Option<MutexGuard<'static, ()>>>,
    mutex: Mutex<()>,
    /// The thread that has entered, or 0.
    holder: AtomicUsize,
    value: UnsafeCell<T>,
}

// SAFETY: `guard` and `value` are touched only under the mutex, and a guard is dropped by the thread that made it.
unsafe impl<T: Send> Sync for Section<T> {}
// SAFETY: as above.
unsafe impl<T: Send> Send for Section<T> {}

#[inline]
fn this_thread() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

impl<T> Section<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { guard: None.into(), mutex: Mutex::new(()), holder: 0.into(), value: value.into() }
    }

    /// `None` if this thread has entered.
    #[inline]
    fn acquire(&self) -> Option<MutexGuard<'_, ()>> {
        match self.mutex.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => {
                (self.holder.load(Relaxed) != this_thread()).then(|| lock(&self.mutex))
            }
        }
    }

    /// `work` must not use this section again.
    #[inline(always)]
    pub(crate) fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let _guard = self.acquire();
        // SAFETY: this thread has the mutex, and no other reference outlives the call that made it.
        work(unsafe { &mut *self.value.get() })
    }

    /// # Safety
    ///
    /// The section does not move until it is left.
    #[inline]
    pub(crate) unsafe fn enter(&self) {
        if let Some(guard) = self.acquire() {
            self.holder.store(this_thread(), Relaxed);
            // SAFETY: this thread has the mutex, which stays where it is.
            unsafe {
                self.guard
                    .get()
                    .write(Some(std::mem::transmute::<MutexGuard<'_, ()>, MutexGuard<'static, ()>>(guard)));
            }
        }
    }

    /// # Safety
    ///
    /// This thread has entered, and the reference ends with its call.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the mutex is held")]
    pub(crate) unsafe fn inside(&self) -> &mut T {
        // SAFETY: the caller's promise.
        unsafe { &mut *self.value.get() }
    }

    /// Does nothing unless this thread has entered.
    #[inline]
    pub(crate) fn leave(&self) {
        if self.holder.load(Relaxed) == this_thread() {
            self.holder.store(0, Relaxed);
            // SAFETY: this thread has the mutex until the guard, which is moved out first, is dropped.
            drop(unsafe { self.guard.get().replace(None) });
        }
    }
}
