//! Reference counting without a heap.

use core::marker::PhantomData;
use core::ops::Deref;

use super::Platform;
use super::block::Block;
use crate::Error;

/// An `Arc` in the HAL's private memory.
pub(crate) struct Shared<T>(Block, PhantomData<T>);

// SAFETY: the bounds are `Arc`'s, for the same reasons.
unsafe impl<T: Send + Sync> Send for Shared<T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Sync for Shared<T> {}

impl<T> Shared<T> {
    /// The private memory that one takes.
    pub(crate) const BYTES: usize = size_of::<T>();

    #[inline(always)]
    pub(crate) fn new(platform: &Platform, value: T) -> Result<Self, Error> {
        Ok(Self(Block::holding(platform, value)?, PhantomData))
    }

    #[cfg(feature = "rdma")]
    pub(crate) fn platform(&self) -> &Platform {
        self.0.platform()
    }

    /// Has the device look for what has ended, as the end of a lease does.
    #[cfg(feature = "rdma")]
    pub(crate) fn note_end(&self) {
        self.0.platform().note_ended_lease();
    }

    #[inline(always)]
    pub(crate) fn is(&self, other: &Self) -> bool {
        self.0.is(&other.0)
    }
}

impl<T> Deref for Shared<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the block holds one `T`, which is only ever shared.
        unsafe { self.0.first().as_ref() }
    }
}

impl<T> Clone for Shared<T> {
    #[inline(always)]
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}
