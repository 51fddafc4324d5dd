//! Locks, among them one that C holds from one call to another.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::boundary::Uncancellable;

/// A panic has been reported as an error already, and the driver's books survive one.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A lock for `ibv_wr_start` to `ibv_wr_complete`, and `ibv_start_poll` to `ibv_end_poll`. The thread that holds it
/// may make other calls on the same object meanwhile. Like libmlx5's it has no waiting list, and so one store frees it.
#[derive(Default)]
pub(crate) struct Section<T> {
    /// The thread that has it, or 0.
    holder: AtomicUsize,
    value: UnsafeCell<T>,
}

// SAFETY: only the holder touches the value.
unsafe impl<T: Send> Sync for Section<T> {}

/// A number that no other living thread has, and that is not 0.
#[inline(always)]
fn this_thread() -> usize {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: by the ABI, a thread's control block starts with its own address. A call would cost a tenth of a post.
    unsafe {
        let block;
        std::arch::asm!("mov {}, fs:0", out(reg) block, options(nostack, readonly, preserves_flags));
        block
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: it has no preconditions.
    unsafe {
        libc::pthread_self() as usize
    }
}

struct Held<'a>(&'a AtomicUsize);

impl Drop for Held<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(0, Ordering::Release);
    }
}

#[inline(always)]
fn try_take(holder: &AtomicUsize) -> bool {
    holder.compare_exchange(0, this_thread(), Ordering::Acquire, Ordering::Relaxed).is_ok()
}

/// Returns false if this thread has it already. The holder may be waiting for a command, so a long wait sleeps.
#[cold]
fn await_turn(holder: &AtomicUsize) -> bool {
    if holder.load(Ordering::Relaxed) == this_thread() {
        return false;
    }
    let mut turns = 0..100;
    while !try_take(holder) {
        if turns.next().is_some() {
            std::thread::yield_now();
        } else {
            let _uncancellable = Uncancellable::begin();
            std::thread::sleep(Duration::from_micros(50));
        }
    }
    true
}

impl<T> Section<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { holder: 0.into(), value: value.into() }
    }

    /// Returns false if this thread had entered already.
    #[inline(always)]
    pub(crate) fn enter(&self) -> bool {
        try_take(&self.holder) || await_turn(&self.holder)
    }

    /// `work` must not use this section again.
    #[inline(always)]
    pub(crate) fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let _held = self.enter().then(|| Held(&self.holder));
        // SAFETY: this thread is the holder, and no other reference outlives the call that made it.
        work(unsafe { &mut *self.value.get() })
    }

    /// # Safety
    ///
    /// This thread has entered, and the reference ends with its call.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the lock is held")]
    pub(crate) unsafe fn inside(&self) -> &mut T {
        // SAFETY: the caller's promise.
        unsafe { &mut *self.value.get() }
    }

    /// Does nothing unless this thread has entered.
    #[inline(always)]
    pub(crate) fn leave(&self) {
        if self.holder.load(Ordering::Relaxed) == this_thread() {
            drop(Held(&self.holder));
        }
    }
}

#[test]
fn one_thread_is_inside_at_a_time_and_may_come_in_again() {
    let section = Section::new(0);
    let add_slowly = |count: &mut u32| {
        let seen = *count;
        std::thread::yield_now();
        *count = seen + 1;
    };
    let work = || {
        for _ in 0..50 {
            section.leave();
            section.with(add_slowly);
            assert!(section.enter());
            section.with(add_slowly);
            assert!(!section.enter());
            section.leave();
        }
    };
    std::thread::scope(|scope| _ = [(); 3].map(|()| scope.spawn(work)));
    assert_eq!(section.with(|count| *count), 300);
}
