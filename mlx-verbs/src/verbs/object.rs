//! Who owns a handle, and how it ends.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use mlx_core::Operation;
use mlx_hal_linux::Sleep;

use super::Context;
use crate::adapter::Driver;
use crate::boundary::{Errno, INVALID, Result, ensure, say};
use crate::channel::Unacknowledged;
use crate::lock::lock;

/// What a program makes in a context. The context has one reference to it, and each object that needs it another.
pub(crate) trait Object: Send + Sync + 'static {
    /// Its context, and its key there.
    fn place(&self) -> (*const Context, u32);

    /// Comes before [`retire`](Self::retire) when the program destroys it, with no lock held.
    fn wind_down(&self) {}

    /// Takes it out of whatever else points to it, before it is dropped.
    fn retire(&self, _driver: &mut Driver) -> Result<()> {
        Ok(())
    }

    fn unacknowledged(&self) -> Option<&Unacknowledged> {
        None
    }
}

/// Declares that handles may be used from any thread.
macro_rules! thread_safe {
    ($($handle:ty),*) => {$(
        // SAFETY: the pointers in its C structure are to objects that outlive it. The program keeps its own writes to
        // that structure in order, as with the stock library, and all of our state is behind locks.
        unsafe impl Send for $handle {}
        // SAFETY: as above.
        unsafe impl Sync for $handle {}
    )*};
}
pub(crate) use thread_safe;

/// An object that is known to be alive, since it removes this pointer when it retires.
pub(crate) struct Alive<T>(NonNull<T>);

// SAFETY: it is a `&T`.
unsafe impl<T: Sync> Send for Alive<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Alive<T> {}

impl<T> Alive<T> {
    /// # Safety
    ///
    /// The object outlives every use of this value and its copies.
    pub(crate) unsafe fn new(object: NonNull<T>) -> Self {
        Self(object)
    }

    pub(crate) fn pointer(self) -> *const T {
        self.0.as_ptr()
    }
}

impl<T> Clone for Alive<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Alive<T> {}

impl<T> Deref for Alive<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the promise to `new`.
        unsafe { self.0.as_ref() }
    }
}

#[derive(Default)]
pub(crate) struct Objects {
    by_key: Mutex<BTreeMap<u32, Arc<dyn Object>>>,
    made: AtomicU32,
}

impl Objects {
    /// A key that no object has. They wrap, after 2^32 objects.
    pub(crate) fn new_key(&self) -> u32 {
        let by_key = lock(&self.by_key);
        loop {
            let key = self.made.fetch_add(1, Ordering::Relaxed);
            if !by_key.contains_key(&key) {
                return key;
            }
        }
    }

    pub(crate) fn insert<T: Object>(&self, object: T) -> NonNull<T> {
        let object = Arc::new(object);
        let pointer = NonNull::new(Arc::as_ptr(&object).cast_mut()).unwrap_or(NonNull::dangling());
        lock(&self.by_key).insert(object.place().1, object);
        pointer
    }

    pub(crate) fn is_empty(&self) -> bool {
        lock(&self.by_key).is_empty()
    }

    /// Ends all that the program has left, as the kernel does, so that no peer reaches its memory any more. The handles
    /// stay allocated, as in the stock library: a garbage collector may still try to destroy them.
    pub(crate) fn clear(&self, driver: &mut Driver) {
        let objects = std::mem::take(&mut *lock(&self.by_key));
        // The card's failure shows again below.
        objects.values().rev().for_each(|object| _ = object.retire(driver));
        objects.into_values().for_each(|object| std::mem::forget(Arc::downgrade(&object)));
        settle(driver);
    }
}

/// Another reference to an object of the program's, which must be in `context`.
///
/// # Safety
///
/// `object` is null, or a handle that has not been destroyed.
pub(crate) unsafe fn share<T: Object>(object: *const T, context: &Context) -> Result<Option<Arc<T>>> {
    // SAFETY: the caller's promise; and every handle is from `Objects::insert`.
    unsafe {
        let Some(alive) = object.as_ref() else { return Ok(None) };
        ensure(std::ptr::eq(alive.place().0, context), INVALID)?;
        Arc::increment_strong_count(object);
        Ok(Some(Arc::from_raw(object)))
    }
}

/// Fails with `EBUSY` while another object needs it. Otherwise the card has let go of it when this returns.
///
/// # Safety
///
/// `object` is null, or a handle that has not been destroyed.
pub(crate) unsafe fn destroy<T: Object>(object: *const T) -> Result<()> {
    // SAFETY: the caller's promise, and a context outlives its objects.
    let (context, key) = unsafe {
        let (context, key) = object.as_ref().ok_or(INVALID)?.place();
        (&*context, key)
    };
    let found = lock(&context.objects.by_key).get(&key).cloned();
    found.ok_or(INVALID)?.wind_down();
    let (mut driver, mut by_key) = (context.adapter.driver()?, lock(&context.objects.by_key));
    let found = by_key.get(&key).ok_or(INVALID)?;
    ensure(Arc::strong_count(found) == 1, Errno(libc::EBUSY))?;
    found.retire(&mut driver)?;
    let removed = by_key.remove(&key);
    drop((driver, by_key));
    removed.iter().filter_map(|object| object.unacknowledged()).for_each(Unacknowledged::wait);
    drop(removed);
    settle(&mut *context.adapter.driver()?);
    Ok(())
}

/// A failure is not the caller's result: that would tell the program that a handle which is gone is still its own.
fn settle(driver: &mut Driver) {
    if let Err(error) = driver.device.settle().wait(&mut Sleep) {
        say(format_args!("the card has not let go of all that was destroyed: {error}"));
    }
}
